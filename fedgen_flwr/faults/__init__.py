"""The built-in faults. Each file is found by its name, as a value of the key `fault`."""
