"""The certificates. Each file has one kind, and `judging.CERTIFICATES` lists them."""
