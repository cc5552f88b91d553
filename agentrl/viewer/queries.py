"""What each page's address can say."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlencode

from pydantic import BaseModel, Field, ValidationError

from agentrl.episode import Split
from agentrl.viewer.episode_index import Filter


class CurvesQuery(BaseModel):
    hide: list[str] = []
    metrics: Literal["main", "all"] = "main"
    smoothing: Annotated[int, Field(ge=1, le=1001)] = 1
    seeds: Literal["together", "apart"] = "together"


class EpisodesQuery(Filter):
    run: str | None = None


class _InGroup(BaseModel):
    run: str | None = None
    split: Split = "train"
    step: int
    group: int
    estimator: str | None = None
    filters: str | None = None
    """The query of the list that led here, for the way back."""


class GroupQuery(_InGroup):
    turns: Literal["brief", "full"] | None = None


class EpisodeQuery(_InGroup):
    index: int
    colour: str | None = None


class Refusal(NamedTuple):
    given: str
    cause: str


def usable_filters(fields: Mapping[str, Any]) -> tuple[EpisodesQuery, dict[str, Refusal]]:
    """People type these, so one wrong field leaves the others working."""
    try:
        return EpisodesQuery.model_validate(fields), {}
    except ValidationError as error:
        causes = {str(each["loc"][0]): each["msg"] for each in error.errors()}
    rest = {name: value for name, value in fields.items() if name not in causes}
    refused = {name: Refusal(fields[name], cause) for name, cause in causes.items()}
    return EpisodesQuery.model_validate(rest), refused


def link(page: str, query: Mapping[str, object] | None = None, /, **changes: object) -> str:
    fields = {**(query or {}), **changes}
    return f"./{page}?{urlencode({k: v for k, v in fields.items() if v is not None}, doseq=True)}"
