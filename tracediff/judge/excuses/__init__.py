"""Excuses: the differences that are larger than rounding, and still no fault."""
