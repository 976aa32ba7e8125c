"""Architectures drawn at random from other people's libraries, in correct and faulty pairs."""
