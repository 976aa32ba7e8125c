"""Changes other people's code for as long as a recording lasts."""
