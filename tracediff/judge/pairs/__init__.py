"""Gets the pairs ready to be judged: in order, masked and measured."""
