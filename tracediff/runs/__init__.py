"""Runs users' programs in processes of their own, and reruns them without changing any file."""
