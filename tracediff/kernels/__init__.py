"""Makes cases from one example of a kernel's arguments, to check it or to record it."""
