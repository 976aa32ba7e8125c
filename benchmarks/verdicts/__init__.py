"""A checked-in table of verdicts on small recorded cases, so that a change of verdict is a diff."""
