"""The built-in metrics. Each file is found by its name, as a value of the key `metrics`."""
