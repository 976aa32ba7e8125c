"""The numbers that a report adds to the verdicts: drift, cases, heat maps and the like."""
