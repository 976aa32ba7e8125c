"""Matches the runs of a model, which two programs may batch, pad and decode differently."""
