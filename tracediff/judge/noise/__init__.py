"""Allowances: how much error rounding may leave in a pair, as a formula of named terms."""
