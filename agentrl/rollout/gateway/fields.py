"""What the requests of all APIs are checked with."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from agentrl.redaction import for_the_model
from agentrl.rollout.gateway.wire import Json, RefusalError
from agentrl.textfiles import valid_unicode


def _lines(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)


def _parsed(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        raise ValueError("this must be JSON in a string")
    with suppress(ValueError, RecursionError):
        return json.loads(arguments)
    return arguments  # shown to the model as it is


Text = Annotated[
    str, BeforeValidator(_lines), AfterValidator(lambda text: for_the_model(valid_unicode(text)))
]
Arguments = Annotated[Any, BeforeValidator(_parsed)]
StopStrings = list[Annotated[str, Field(min_length=1)]]


class Part(BaseModel):
    """Of a chat. Other fields are passed over: clients send back whatever came with a reply."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    def require(self, *names: str) -> None:
        if missing := [name for name in names if name not in self.model_fields_set]:
            raise ValueError(f"{missing[0]} is missing")


class Settings(Part):
    """A field that is not listed is refused."""

    model_config = ConfigDict(extra="forbid")


class Tool(Settings):
    type: str = ""  # first, since the other kinds of tools lack the other fields
    name: str
    description: str | None = None
    strict: bool = False
    defer_loading: Literal[False] = False
    allowed_callers: list[Literal["direct"]] = []

    def shown(self, /, **schemas: object) -> Json:
        """Templates print this, so each API must give the same keys in the same order."""
        fields = {"name": self.name, "description": self.description, **schemas}
        function = {name: value for name, value in fields.items() if value is not None}
        text = valid_unicode(json.dumps(function, ensure_ascii=False))
        return {"type": "function", "function": json.loads(text)}


class Body(Settings):
    model: str = "policy"
    stream: bool = False
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, gt=0, le=1)
    # These change no reply.
    metadata: Json = {}
    service_tier: str | None = None


class OpenAiBody(Body):
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: Literal[0] = 0
    # These change no reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[Literal["mode", "ttl"], str] = {}


@contextmanager
def as_refusals() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"] if part != "[key]") or "the body"
        why = problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("extra_forbidden", "too_long") or "[key]" in problem["loc"]:
            why = "this field is not supported. Leave it out"
        elif problem["type"] == "model_type":
            why = "this must be a JSON object"
        elif problem["type"] == "literal_error":
            why = f"only {problem['ctx']['expected']} is supported"
        raise RefusalError(f"{field}: {why}.", param=field) from None
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"The body is not JSON: {error}") from None
