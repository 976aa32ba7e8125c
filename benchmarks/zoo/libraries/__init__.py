"""For each library: the names of its architectures, and recipes for a tiny model of each."""
