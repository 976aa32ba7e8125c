"""How large the HTML report is, and how soon it opens."""
