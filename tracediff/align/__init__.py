"""Works out which tensor is which. `docs/alignment.md` describes the method."""
