"""What protects a real site: its policy, its masks and its records. `release.py` applies them."""
