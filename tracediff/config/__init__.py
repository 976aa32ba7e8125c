"""What the user may say about a comparison: tolerances, a map between names, stages and masks."""
