"""Turns a pair of tensors into numbers, in one streaming pass."""
