"""Finds tensors in arguments, and brings them into the form that is stored."""
