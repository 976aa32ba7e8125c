"""What is expected of each kind of tensor. `bench.py` chooses the rule."""
