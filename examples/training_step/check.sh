#!/bin/sh
# Compares one training step from two .npz files. The exit status is the verdict.
set -e
here=$(dirname "$0")
python "$here/dump.py"
tracediff compare traces/training_step/torch.npz traces/training_step/optax.npz \
    --config "$here/tolerances.toml" \
    --json traces/training_step/report.json --markdown traces/training_step/report.md
