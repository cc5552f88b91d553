"""The viewer's pages: from a query to HTML."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel, Field

from agentrl.advantages.credit import has_signal
from agentrl.episode import Ending, Split
from agentrl.errors import InputError, suggest
from agentrl.experiments.credit_comparison import named_estimators
from agentrl.seeds import derive_seed
from agentrl.viewer.charts import Series, chart
from agentrl.viewer.episode_index import PAGE_SIZE, Filter
from agentrl.viewer.group_credit import GroupCredit, group_credit
from agentrl.viewer.tokens import find_tokenizer, token_rows
from agentrl.viewer.watched_runs import WatchedRun, WatchedRuns

_MAIN_METRICS = (
    "reward success eval/reward eval/success turns reply_tokens "
    "groups_with_signal entropy kl loss grad_norm logprob_gap"
).split()
_COLOURS = 8
_SHADES = 5

Query = Mapping[str, object]


class CurvesQuery(BaseModel):
    hide: list[str] = []
    metrics: Literal["main", "all"] = "main"
    smoothing: Annotated[int, Field(ge=1, le=1001)] = 1


class EpisodesQuery(Filter):
    run: str | None = None


class GroupQuery(BaseModel):
    run: str | None = None
    split: Split = "train"
    step: int
    group: int
    estimator: str | None = None


class EpisodeQuery(GroupQuery):
    index: int
    colour: Literal["mask", "logprob"] = "mask"


class Site:
    def __init__(self, paths: Sequence[Path], estimators: str | None) -> None:
        self._runs, self._estimators = WatchedRuns(paths), estimators
        if estimators is not None:
            named_estimators(self._runs.named(None).saved, estimators)  # to refuse a wrong one now
        self._templates = Environment(
            loader=PackageLoader("agentrl.viewer", "pages"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals |= {"link": _link, "shade": _shade, "exp": math.exp}
        self._templates.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)

    def version(self) -> str:
        """Changes whenever a run does."""
        return f"{derive_seed(repr([(run.name, run.stamps()) for run in self._runs.all()])):x}"

    def curves(self, query: CurvesQuery) -> str:
        version, runs = self.version(), self._runs.all()
        families = list(dict.fromkeys(run.family for run in runs))
        colours = {run.name: families.index(run.family) % _COLOURS for run in runs}
        series: dict[str, list[Series]] = {metric: [] for metric in _MAIN_METRICS}
        for run in (run for run in runs if run.name not in query.hide):
            for metric, curve in run.overview().curves.items():
                if query.metrics == "all" or metric in _MAIN_METRICS:
                    series.setdefault(metric, []).append(Series(run.name, colours[run.name], curve))
        charts = [
            chart(metric, lines, 1 if metric.startswith("eval/") else query.smoothing)
            for metric, lines in series.items()
            if lines
        ]
        return self._page("curves", query, version, runs=runs, colours=colours, charts=charts)

    def episodes(self, query: EpisodesQuery) -> str:
        version, run = self.version(), self._runs.named(query.run)
        return self._page(
            "episodes",
            query,
            version,
            run=run,
            run_names=[each.name for each in self._runs.all()],
            endings=[ending.value for ending in Ending],
            found=run.index.find(query),
            page_size=PAGE_SIZE,
        )

    def group(self, query: GroupQuery) -> str:
        run, credit = self._credit(query)
        chosen = query.estimator or next(iter(credit.advantages), None)
        if chosen is not None and chosen not in credit.advantages:
            hint = suggest(chosen, credit.advantages)
            raise InputError(f"This group has no advantages under '{chosen}'. {hint}")
        advantages = {} if chosen is None else credit.advantages[chosen]
        return self._page(
            "group",
            query,
            run=run,
            credit=credit,
            chosen=chosen,
            advantages=advantages,
            largest=max(map(abs, advantages.values()), default=0),
        )

    def episode(self, query: EpisodeQuery) -> str:
        run, credit = self._credit(query)
        episode = next((each for each in credit.episodes if each.index == query.index), None)
        if episode is None:
            raise InputError(f"Group {query.group} has no episode {query.index}.")
        recipe = run.overview().recipe
        tokenizer = find_tokenizer(run.saved.folder.model, recipe.model.path if recipe else None)
        scored = any(turn.advantage is not None for turn in episode.turns)
        own = None if recipe is None else recipe.members().get(episode.member)
        drops = own is not None and own.advantage.drop_flat_groups
        idle = scored and own is not None and not own.loss.touches_every_turn
        reasons = {
            "it is an evaluation": episode.split == "eval",
            "it failed": episode.failed,
            "its group had no signal": drops and scored and not has_signal(credit.episodes),
            "its advantages are all 0": idle and not has_signal([episode]),
        }
        return self._page(
            "episode",
            query,
            run=run,
            credit=credit,
            episode=episode,
            rows=token_rows(episode, tokenizer),
            has_tokenizer=tokenizer is not None,
            untrained_because=next((reason for reason in reasons if reasons[reason]), None),
        )

    def problem(self, message: str) -> str:
        return self._page("problem", CurvesQuery(), message=message)

    def _credit(self, query: GroupQuery) -> tuple[WatchedRun, GroupCredit]:
        """Estimators come from the command line alone: a URL must not be able to import code."""
        run = self._runs.named(query.run)
        estimators = named_estimators(run.saved, self._estimators)
        return run, group_credit(run.saved, query.split, query.step, query.group, estimators)

    def _page(self, name: str, query: BaseModel, version: str = "", **values: object) -> str:
        """A page with a `version` follows the runs."""
        template = self._templates.get_template(f"{name}.html")
        return template.render(values, page=name, query=query.model_dump(), version=version)


def _link(page: str, query: Query | None = None, /, **changes: object) -> str:
    fields = {**(query or {}), **changes}
    return f"./{page}?{urlencode({k: v for k, v in fields.items() if v is not None}, doseq=True)}"


def _shade(value: float, largest: float) -> int:
    """From 0, for no more than a rounding error, to `_SHADES`."""
    return min(_SHADES, math.ceil(_SHADES * abs(value) / largest - 1e-6)) if largest > 1e-9 else 0
