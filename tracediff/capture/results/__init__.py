"""Records results: what a program holds at its end, prints or saves, if it descends from a model."""
