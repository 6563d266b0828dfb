"""Three ways to run the same two apps: in this process, on Ray, and on a real SuperLink."""

import joblib


def cores() -> int:
    """Return the number of cores that this process may use, within a container's quota too."""
    return joblib.cpu_count()
