"""The `data` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nemo_rl_lite.config.base import Fraction, Name, Section


class DataSource(Section):
    data_path: Name | Annotated[list[Name], Field(min_length=1)] | None = None


class DataConfig(Section):
    train: DataSource = DataSource()
    validation: DataSource = DataSource()
    validation_fraction: Fraction = 0.0
    columns: dict[Literal["prompt", "chosen", "rejected"], Name] = {}
    system_prompt: str | None = None
    shuffle: bool = True
    on_bad_row: Literal["error", "skip"] = "error"
    on_long_row: Literal["drop", "truncate", "error"] = "drop"

    @model_validator(mode="after")
    def _one_source_of_validation(self) -> Self:
        if self.validation.data_path and self.validation_fraction:
            raise ValueError("set either data.validation.data_path or data.validation_fraction, not both")
        return self
