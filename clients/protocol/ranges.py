"""Numbers with a range, which pydantic checks in keys and in the arguments of bounds."""

from typing import Annotated, TypeAlias

from pydantic import Field

Positive: TypeAlias = Annotated[float, Field(gt=0)]
Amount: TypeAlias = Annotated[float, Field(ge=0)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Inside: TypeAlias = Annotated[float, Field(gt=0, lt=1)]
Momentum: TypeAlias = Annotated[float, Field(ge=0, lt=1)]
