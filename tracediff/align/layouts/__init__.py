"""The rearrangements and cuts that are tried, and the choice among those that fit."""
