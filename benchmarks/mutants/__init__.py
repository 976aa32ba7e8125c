"""One-line mutants of other people's models, which need no label: the line is known."""
