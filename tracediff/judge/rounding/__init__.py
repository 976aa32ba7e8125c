"""How much error rounding may leave."""
