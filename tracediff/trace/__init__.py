"""What a trace is, and how one is written and read. `docs/format.md` specifies the files."""
