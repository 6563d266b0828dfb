"""From rows to clients, to each client's sets of rows, and to its shards."""
