"""Numbers with a range, which pydantic checks in keys and in the arguments of bounds."""

import math
from typing import Annotated, TypeAlias

from pydantic import AfterValidator, Field


def _finite_up_to_a_thousand(epsilon: float) -> float:
    if 1000 < epsilon < math.inf:
        raise ValueError("an epsilon above 1000 protects nothing")
    return epsilon


Positive: TypeAlias = Annotated[float, Field(gt=0)]
Amount: TypeAlias = Annotated[float, Field(ge=0)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Inside: TypeAlias = Annotated[float, Field(gt=0, lt=1)]
Momentum: TypeAlias = Annotated[float, Field(ge=0, lt=1)]
Epsilon: TypeAlias = Annotated[
    float, Field(ge=0.01, allow_inf_nan=True), AfterValidator(_finite_up_to_a_thousand)
]
