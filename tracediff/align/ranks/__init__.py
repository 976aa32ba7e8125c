"""Turns the parts that several ranks recorded into one trace of whole tensors."""
