"""Pairs a model's runs by content: a row or token with its twin, wherever that lies."""
