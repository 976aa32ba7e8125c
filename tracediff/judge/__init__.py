"""Turns numbers into verdicts. `docs/method.md` gives the reasoning behind each rule."""
