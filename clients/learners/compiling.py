"""Compiling loops with Numba, whose cache on disk serves speed alone."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache

Loop = TypeVar("Loop", bound=Callable[..., Any])


class _OptionalCache(FunctionCache):
    def save_overload(self, sig: object, data: object) -> None:
        with suppress(OSError):  # the disk is full
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


def compiled(**options: Any) -> Callable[[Loop], Loop]:
    """Return `numba.njit` with a cache, but one that never stops a study."""

    def compile_loop(loop: Loop) -> Loop:
        dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(loop)
        # This is what `cache=True` does. It fails if no folder can be written to.
        with suppress(RuntimeError):
            dispatcher._cache = _OptionalCache(loop)  # type: ignore[no-untyped-call]
        return dispatcher

    return compile_loop


# Sums may be reordered, but NaN must still propagate: it is how divergence is noticed.
_FAST_MATH = {"reassoc", "contract"}
vectorised = compiled(fastmath=_FAST_MATH)
"""Compiles a loop whose sums may be taken in any order."""
inlined = numba.njit(forceinline=True, fastmath=_FAST_MATH, error_model="numpy")
"""Compiles a part of a `vectorised` loop."""
