"""Runs the program to be recorded, and describes where it runs."""
