"""A recording, free of any framework. `docs/recorders.md` describes what a recorder adds."""
