"""The viewer's pages: from a query to HTML."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from agentrl.advantages.credit import has_signal
from agentrl.episode import Ending, Episode, Group
from agentrl.errors import InputError
from agentrl.experiments.credit.comparison import named_estimators
from agentrl.plugins import forget_edited_plugins
from agentrl.seeds import derive_seed
from agentrl.viewer.arms import arms_of
from agentrl.viewer.charts import Series, chart
from agentrl.viewer.episode_index import PAGE_SIZE
from agentrl.viewer.glance import episode_lanes, group_lanes, largest_turns
from agentrl.viewer.group_credit import GroupCredit, group_credit, has_credit
from agentrl.viewer.group_shape import GroupShape
from agentrl.viewer.queries import (
    CurvesQuery,
    EpisodeQuery,
    EpisodesQuery,
    GroupQuery,
    Refusal,
    link,
)
from agentrl.viewer.shades import figure, strip, tone
from agentrl.viewer.token_colours import TokenColours
from agentrl.viewer.tokens import find_tokenizer, replies, token_rows
from agentrl.viewer.watched_runs import Overview, WatchedRun, WatchedRuns

_MAIN_METRICS = (
    "reward success eval/reward eval/success turns reply_tokens "
    "groups_with_signal entropy kl loss grad_norm logprob_gap"
).split()
_FEW_TURNS = 8  # so many can be taken in as they are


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
        self._templates.globals |= {"link": link, "tone": tone, "strip": strip, "number": figure}
        self._templates.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
        self._templates.filters["mean"] = fmean

    def version(self, shown: str | None = None) -> str:
        """Changes whenever a run does. It is `gone` if the run that a page shows is."""
        runs = self._runs.all()
        if not runs or (shown and shown not in (run.name for run in runs)):
            return "gone"
        return f"{derive_seed(repr([(run.name, run.stamps()) for run in runs])):x}"

    def curves(self, query: CurvesQuery) -> str:
        version, runs = self.version(), self._runs.all()
        arms = arms_of(runs, together=query.seeds == "together")
        series: dict[str, list[Series]] = {metric: [] for metric in _MAIN_METRICS}
        for arm in (arm for arm in arms if arm.name not in query.hide):
            for metric, seeds in arm.curves().items():
                if query.metrics == "all" or metric in _MAIN_METRICS:
                    series.setdefault(metric, []).append(Series(arm.label, arm.colour, seeds))
        charts = [
            chart(metric, lines, 1 if metric.startswith("eval/") else query.smoothing)
            for metric, lines in series.items()
            if lines
        ]
        has_seeds = len({run.arm for run in runs}) < len(runs)
        return self._page("curves", query, version, arms=arms, charts=charts, has_seeds=has_seeds)

    def episodes(self, query: EpisodesQuery, refused: Mapping[str, Refusal] | None = None) -> str:
        version, run = self.version(), self._runs.named(query.run)
        return self._page(
            "episodes",
            query,
            version,
            run,
            run_names=[each.name for each in self._runs.all()],
            endings=[ending.value for ending in Ending],
            found=run.index.find(query),
            page_size=PAGE_SIZE,
            filters=urlencode(query.model_dump(exclude_defaults=True, exclude={"run"})) or None,
            refused=refused or {},
        )

    def group(self, query: GroupQuery) -> str:
        run, credit = self._credit(query)
        shape, advantages = GroupShape(credit.episodes), credit.advantages[credit.chosen]
        largest = largest_turns(shape, advantages)
        return self._page(
            "group",
            query,
            run=run,
            credit=credit,
            shape=shape,
            advantages=advantages,
            largest=largest,
            lanes=group_lanes(shape, advantages, largest[0] if largest else None),
            detail=query.turns or ("brief" if shape.length > _FEW_TURNS else "full"),
        )

    def episode(self, query: EpisodeQuery) -> str:
        run, credit = self._credit(query)
        episode = next((each for each in credit.episodes if each.index == query.index), None)
        if episode is None:
            raise InputError(f"Group {query.group} has no episode {query.index}.")
        recipe = (overview := run.overview()).recipe
        tokenizer = find_tokenizer(run.saved.folder.model, recipe.model.path if recipe else None)
        rows, reason = (
            token_rows(episode, tokenizer),
            _why_untrained(episode, credit.episodes, overview),
        )
        shared = GroupShape(credit.episodes).shared_turns(episode)
        trained_from = len(episode.turns) if reason else shared
        return self._page(
            "episode",
            query,
            run=run,
            credit=credit,
            episode=episode,
            shared=shared,
            lanes=episode_lanes(episode, credit) if len(episode.turns) > _FEW_TURNS else [],
            rows=rows,
            replies=replies(rows),
            colours=TokenColours(
                episode, credit.advantages[credit.chosen], query.colour, trained_from
            ),
            has_tokenizer=tokenizer is not None,
            untrained_because=reason,
        )

    def problem(self, message: str) -> str:
        return self._page("problem", CurvesQuery(), message=message)

    def _credit(self, query: GroupQuery | EpisodeQuery) -> tuple[WatchedRun, GroupCredit]:
        """Estimators come from the command line alone: a URL must not be able to import code."""
        run = self._runs.named(query.run)
        forget_edited_plugins()
        estimators = named_estimators(run.saved, self._estimators)
        place, only_chosen = (query.split, query.step, query.group), isinstance(query, GroupQuery)
        return run, group_credit(run.saved, place, estimators, query.estimator, only_chosen)

    def _page(
        self,
        name: str,
        query: BaseModel,
        version: str = "",
        run: WatchedRun | None = None,
        **values: object,
    ) -> str:
        """A page with a `version` follows the runs."""
        fields = query.model_dump() | ({"run": run.name} if run else {})
        template = self._templates.get_template(f"{name}.html")
        return template.render(values, page=name, query=fields, version=version, run=run)


def _why_untrained(episode: Episode, group: Group, overview: Overview) -> str | None:
    own = None if overview.recipe is None else overview.recipe.members().get(episode.member)
    credited = any(map(has_credit, episode.turns))
    needs_credit = overview.command == "train"
    drops = own is not None and own.advantage.drop_flat_groups
    idle = needs_credit and own is not None and not own.loss.touches_every_turn
    reasons = {
        "it is an evaluation": episode.split == "eval",
        "it failed": episode.failed,
        "it is a copy, judged again": overview.command == "eval",
        # In format 1, a dropped group has advantages of 0.
        "its group had no signal": needs_credit and drops and credited and not has_signal(group),
        "it was dropped before the update": needs_credit and not credited,
        "its advantages are all 0": idle and not has_signal([episode]),
    }
    return next((reason for reason in reasons if reasons[reason]), None)
