"""FedGen's other top-level packages have common names, which a user's module can hide."""

from importlib.util import find_spec
from pathlib import Path


def require_ours(package: str) -> None:
    """Raise ImportError if `package` is not ours. Each of ours defines `PART_OF_FEDGEN`."""
    spec = find_spec(package)
    origin = spec.origin if spec else None
    if origin and b"PART_OF_FEDGEN" not in Path(origin).read_bytes():
        raise ImportError(
            f"FedGen needs its own package {package!r}, but {origin} hides it. Rename that "
            "module, or start Python from another folder."
        )
