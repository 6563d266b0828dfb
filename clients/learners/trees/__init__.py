"""Boosted trees. `fedgen_flwr/algorithms/boosting.py` grows them."""
