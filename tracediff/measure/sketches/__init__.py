"""Makes sketches of tensors, and estimates errors from them."""
