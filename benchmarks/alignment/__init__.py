"""How much the aligner pairs, whether it pairs anything wrongly, and how long it takes."""
