"""Takes each number, estimate and excuse out of the judge in turn, to see which case needs it."""
