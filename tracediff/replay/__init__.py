"""Feeds a recorded trace into a running model."""
