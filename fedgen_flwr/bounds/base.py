"""What every formula returns, and the checks of its arguments."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, ParamSpec, TypeAlias

import numpy as np
from pydantic import ConfigDict, Field, ValidationError, validate_call

from clients.protocol.errors import InputError

Count: TypeAlias = Annotated[int, Field(ge=1, le=10**15)]
Rounds: TypeAlias = Annotated[int, Field(ge=1, le=10**6)]
Filled = Field(min_length=1)


@dataclass(frozen=True)
class Bound:
    """The value of a formula.

    Attributes:
        value: What the formula gives.
        kind: A 'number' has explicit constants. A 'rate' has unknown ones, so only its shape
            means anything and it is never a guarantee.
        bounds: What the value bounds, or is.
        terms: The parts that the value is made of.
    """

    value: float
    kind: Literal["number", "rate"]
    bounds: str
    terms: dict[str, float] = field(default_factory=dict)


FORMULAS: dict[str, Callable[..., Bound]] = {}
"""Every formula, under the name that `fedgen bound` knows it by."""

P = ParamSpec("P")
_FINITE_NUMBERS = ConfigDict(allow_inf_nan=False, defer_build=True)


def formula(name: str) -> Callable[[Callable[P, Bound]], Callable[P, Bound]]:
    """Register a formula, and check its arguments against their annotations."""

    def register(function: Callable[P, Bound]) -> Callable[P, Bound]:
        validated: Any = validate_call(config=_FINITE_NUMBERS)(function)
        signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> Bound:
            given = signature.bind(*args, **kwargs).arguments
            plain = {
                k: v.tolist() if isinstance(v, np.ndarray | np.generic) else v
                for k, v in given.items()
            }
            try:
                return validated(**plain)
            except ValidationError as error:
                first = error.errors()[0]
                raise InputError(f"{first['loc'][0]}={first['input']!r}: {first['msg']}.") from None
            except (OverflowError, ZeroDivisionError):
                raise InputError(
                    f"{name} overflows for {plain}. Give less extreme values."
                ) from None

        FORMULAS[name] = checked
        return checked

    return register


def require(holds: bool, argument: str, value: object, condition: str) -> None:
    """Refuse an argument that breaks a condition involving the others."""
    if not holds:
        raise InputError(f"{argument}={value!r}: Input should {condition}.")
