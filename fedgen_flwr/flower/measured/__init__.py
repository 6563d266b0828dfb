"""Measuring what FedGen did not train: another Flower app, or a file of weights."""
