"""On the PYTHONPATH of a recorded program's children, so that each runs `sitecustomize`."""
