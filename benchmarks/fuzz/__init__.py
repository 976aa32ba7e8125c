"""Coverage-guided fuzzing of the readers of traces and config files."""
