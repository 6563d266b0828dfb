"""A saved model: its file, its coefficients, and applying or exporting it."""
