"""From a function to a schema, and from a call to a result."""

import asyncio
import datetime
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from agentrl import InputError, Toolbox, ToolCall, ToolError, tool


class Place(BaseModel):
    city: str


@tool
async def book(
    day: datetime.date,
    where: list[Place],
    json: bool = False,
    seats: Annotated[int, Field(ge=1, description="How many.")] = 1,
    kind: Literal["bus", "train"] | None = None,
) -> dict:
    """Book a trip.

    Args:
        day: When to leave.
    """
    if where[0].city == "Atlantis":
        raise ToolError("No such city.")
    return {"day": day, "to": where[0].city, "seats": seats}


@tool
def repeat(text: str, times: int) -> str:
    """Repeat a text."""
    return text * (100 // times)


GOOD = {"day": "2024-02-29", "where": [{"city": "北京"}]}


def call(name, arguments, **options):
    (result,) = asyncio.run(
        Toolbox([book, repeat], **options).run([ToolCall("id7", name, arguments)])
    )
    assert (result.role, result.tool_call_id) == ("tool", "id7")
    return result


def test_the_schema_is_valid_and_carries_the_docstring():
    function = book.schema["function"]
    jsonschema.Draft202012Validator.check_schema(function["parameters"])
    assert (function["name"], function["description"]) == ("book", "Book a trip.")
    properties = function["parameters"]["properties"]
    assert list(properties) == ["day", "where", "json", "seats", "kind"]
    assert properties["day"]["description"] == "When to leave."
    assert properties["seats"]["description"] == "How many."
    assert function["parameters"]["required"] == ["day", "where"]


@pytest.mark.parametrize(
    "change",
    [{}, {"seats": 2, "kind": None}, {"kind": "bus", "json": True}, {"seats": 0}, {"seats": "2"},
     {"seats": True}, {"seats": 1.5}, {"kind": "boat"}, {"where": "Oslo"}, {"where": [{}]},
     {"day": None}, {"extra": 1}],
)  # fmt: skip
def test_arguments_pass_exactly_when_the_schema_allows_them(change):
    allowed = jsonschema.Draft202012Validator(book.schema["function"]["parameters"])
    result = call("book", GOOD | change)
    assert result.failed != allowed.is_valid(GOOD | change)
    assert not result.failed or next(iter(change)) in result.content


def test_results_are_text_or_json_and_long_ones_are_cut_with_a_mark():
    assert call("book", GOOD).content == '{"day":"2024-02-29","to":"北京","seats":1}'
    cut = call("repeat", {"text": "ab", "times": 1}, max_result_characters=4)
    assert (cut.content, cut.failed) == ("abab\n[cut: 196 more characters]", False)
    assert repeat("a", 50) == "aa"


def test_the_models_mistakes_are_short_observations_and_other_errors_are_raised():
    assert call("book", GOOD | {"where": [{"city": "Atlantis"}]}).content == "Error: No such city."
    assert "Did you mean 'book'" in call("boook", {}).content
    assert len(call("x" * 10**6, {}).content) < 500
    assert len(call("book", {str(n): n for n in range(10_000)}).content) < 500
    with pytest.raises(ZeroDivisionError):
        call("repeat", {"text": "a", "times": 0})


def test_what_cannot_be_a_tool_is_refused_when_it_is_defined():
    def undocumented(a: int): ...

    def untyped(a):
        """Documented."""

    def variadic(*a: int):
        """Documented."""

    for function in (undocumented, untyped, variadic):
        with pytest.raises(InputError, match=function.__name__):
            tool(function)
    with pytest.raises(InputError, match=r"@agentrl\.tool"):
        Toolbox([untyped])
    with pytest.raises(InputError, match="Two tools"):
        Toolbox([book, tool(book._function)])
