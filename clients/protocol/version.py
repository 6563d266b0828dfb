"""FedGen's version. A Flower bundle is not installed, so it cannot be read from the metadata."""

__version__ = "2.0.0"
