"""Pairs the weights, which a bug in the forward pass does not change."""
