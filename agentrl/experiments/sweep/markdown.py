"""A sweep's results as Markdown."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from agentrl.experiments.intervals import Mean
from agentrl.experiments.sweep.learning_curves import Cost
from agentrl.experiments.sweep.measures import Level, Measure, SweepResults
from agentrl.experiments.tables import as_text, markdown_table
from agentrl.store.recipe_changes import changes_between

_PLACES = ("run.dir", "run.seed")


def sweep_markdown(results: SweepResults) -> str:
    parts = [*_overview(results), *_compared(results), *_levels(results), *_arms(results)]
    if results.unfinished:
        parts.append(f"Left out, since unfinished: {as_text(', '.join(results.unfinished))}.")
    return "\n\n".join(parts) + "\n"


def _overview(results: SweepResults) -> Iterator[str]:
    shown = [each for each in results.overview if any(each.values.values())]
    rows = [
        [arm, str(len(runs)), *(_cell(each.mean(arm)) for each in shown)]
        for arm, runs in results.runs.items()
    ]
    yield _table(["arm", "seeds", *(each.name for each in shown)], rows)
    yield "Means over seeds, with Student's 95% intervals. In training: the mean of all steps."


def _compared(results: SweepResults) -> Iterator[str]:
    baseline, header, rows = results.baseline, ["arm"], [[arm] for arm in results.runs]
    for each in results.compared.values():
        header += [each.name, "difference"]
        for row in rows:
            row += [_cell(each.mean(row[0])), _difference(results, row[0], each, "+.3f")]
    yield (
        f"{results.metric}, up to a horizon of {results.horizon:,.0f} {results.by.unit}, which "
        "every run reached. End: a run's last value. Area: the curve's mean height up to the "
        "horizon."
    ) + f" Differences are from {as_text(baseline)}, paired by seed." * (len(rows) > 1)
    yield _table(header, rows)


def _levels(results: SweepResults) -> Iterator[str]:
    if not results.levels:
        yield "The baseline did not improve, so there are no tokens to a level. --level sets one."
        return
    yield (
        f"{results.tokens.unit.capitalize()} until {results.metric} first reaches a level. In the "
        f"capped mean, a run that has not by {results.token_horizon:,.0f} counts as that, which "
        "is less than it needs."
    )
    header = ["arm", "level", "reached", "median", "ratio", "capped mean", "difference"]
    yield _table(header, [_level(results, n, arm) for n in results.levels for arm in results.runs])


def _level(results: SweepResults, level: Level, arm: str) -> list[str]:
    reached = level.reached.values[arm]
    own, baseline = level.median(arm), level.median(results.baseline)
    return [
        arm,
        f"{level.level:.4g}",
        f"{sum(reached.values()):.0f} of {len(reached)}",
        "not reached" if own is None else f"{own:,.0f}",
        f"{own / baseline:.2f}" if own is not None and baseline else "",
        _cell(level.tokens.mean(arm), ",.0f"),
        _difference(results, arm, level.tokens, "+,.0f"),
    ]


def _arms(results: SweepResults) -> Iterator[str]:
    """From the stored recipes: the sweeps in one folder may differ in keys that name no arm."""
    baseline, rows, changes = results.runs[results.baseline], [], {}
    for arm, runs in results.runs.items():
        seed = next((seed for seed in runs if seed in baseline), None)
        ours, theirs = (of[min(of) if seed is None else seed].recipe for of in (runs, baseline))
        changes[arm] = [c for c in changes_between(theirs, ours) if c.key not in _PLACES]
    for arm, runs in results.runs.items():
        own = {change.key: change.new for change in changes[arm]}
        if arm == results.baseline:
            own = {c.key: c.old for of in changes.values() for c in of if c.old is not None}
        steps, sampled, both = (fmean(run.spent[by][-1] for run in runs.values()) for by in Cost)
        spent = (f"{each:,.0f}" for each in (steps, sampled, both - sampled))
        rows.append([arm, *spent, " ".join(f"{key}={own[key]!s:.100}" for key in own)])
    yield "What a run spent on average, and where each arm's recipe differs from the baseline's."
    yield _table(["arm", "steps", "sampled tokens", "scored tokens", "recipe"], rows)


def _difference(results: SweepResults, arm: str, of: Measure, form: str) -> str:
    if (found := of.difference(arm, results.baseline)) is None:
        return "" if arm == results.baseline else "no seed in common"
    is_whole = found.seeds == len(of.values[arm]) == len(of.values[results.baseline])
    return _cell(found, form) + ("" if is_whole else f", pairs: {found.seeds}")


def _cell(found: Mean | None, form: str = ".3f") -> str:
    if found is None:
        return ""
    interval = "" if found.low is None else f" ({found.low:{form}} to {found.high:{form}})"
    return f"{found.mean:{form}}{interval}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without the columns that are empty, such as the differences of a single arm."""
    kept = [n for n in range(len(header)) if any(row[n] for row in rows)]
    return markdown_table([header[n] for n in kept], [[as_text(r[n]) for n in kept] for r in rows])
