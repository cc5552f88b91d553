"""What the sections of a recipe have in common."""

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
# A stored recipe may hold a reference in its place.
Url = Annotated[str, Field(pattern=r"^(https?://|\$\{)")]
MAX_EPISODES = 2**20
Count = Annotated[int, Field(gt=0, le=MAX_EPISODES)]
SmallCount = Annotated[int, Field(gt=0, le=4096)]
# null clears what an extended recipe set.
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    def differs(self, key: str) -> bool:
        """From its default. A stored recipe spells out every key, so being set says nothing."""
        return bool(getattr(self, key) != type(self).model_fields[key].default)

    @field_validator("*", mode="before")
    @classmethod
    def _null_clears_a_section(cls, value: object, info: ValidationInfo) -> object:
        is_section = isinstance(cls.model_fields[info.field_name or ""].default, Section)
        return {} if value is None and is_section else value

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        wanted = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and wanted not in (bool, bool | None):
            default = cls.model_fields[info.field_name or ""].default
            holds = type(default).model_fields if isinstance(default, Section) else ()
            raise ValueError(
                "this key is not a switch" + (f". It holds {', '.join(holds)}" if holds else "")
            )
        return value
