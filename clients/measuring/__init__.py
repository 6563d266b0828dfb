"""A node's side of an evaluation. `loop.py` is the place to start."""
