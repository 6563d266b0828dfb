"""Three ways to run the same two apps: in this process, on Ray, and on a real SuperLink."""

import joblib
import psutil

_BYTES_PER_NODE = 3e9


def cores() -> int:
    """Return the number of cores that this process may use, within a container's quota too."""
    return joblib.cpu_count()


def nodes_in_memory() -> int:
    """Return for how many processes that train a network this machine has the memory."""
    return int(psutil.virtual_memory().total // _BYTES_PER_NODE)
