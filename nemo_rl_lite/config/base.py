"""The value types and the base class that the config schema is built from."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_boolean(value: Any) -> Any:
    """Rejects true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_NOT_BOOLEAN = BeforeValidator(_refuse_boolean)
Count = Annotated[int, Field(ge=1), _NOT_BOOLEAN]
CountOrZero = Annotated[int, Field(ge=0), _NOT_BOOLEAN]
Number = Annotated[float, _NOT_BOOLEAN]
Positive = Annotated[float, Field(gt=0), _NOT_BOOLEAN]
NonNegative = Annotated[float, Field(ge=0), _NOT_BOOLEAN]
Fraction = Annotated[float, Field(ge=0, lt=1), _NOT_BOOLEAN]
Name = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
