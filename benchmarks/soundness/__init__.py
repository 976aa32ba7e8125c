"""Spoils one value of a passing pair, and counts the times that it still passes."""
