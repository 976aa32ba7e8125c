"""Says where in a tensor the error lies, and what probably causes it."""
