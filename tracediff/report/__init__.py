"""The result of a comparison, and the forms in which it is shown."""
