"""What the server and the nodes agree on. Only `wire` imports Flower."""

# A Flower bundle is not installed, so the version cannot be read from the metadata.
__version__ = "2.0.0"
