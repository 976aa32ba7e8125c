"""Plants faults in real ports, and scores verdicts on them and on correct ports."""
