"""The built-in algorithms. Each file is found by its name, as a value of the key `strategy`."""
