"""What is expected of each kind of tensor. `pair_judge.py` chooses the rule."""
