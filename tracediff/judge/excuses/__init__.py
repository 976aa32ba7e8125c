"""Differences that are no fault, or that prove nothing."""
