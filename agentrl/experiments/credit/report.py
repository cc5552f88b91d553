"""A comparison of estimators, as text."""

import math
import textwrap
from collections.abc import Iterator, Mapping

from agentrl.experiments.credit.comparison import Comparison
from agentrl.experiments.credit.ranking import Estimate, Ranking
from agentrl.experiments.tables import markdown_table

_SIZES = {"1": (1, 1), "2": (2, 2), "3-4": (3, 4), "5-8": (5, 8), "9 or more": (9, math.inf)}


def comparison_report(comparison: Comparison) -> str:
    return "\n\n".join(_sections(comparison))


def ranking_report(ranking: Ranking) -> str:
    rows = [
        [name, *map(_estimate, (score.correlation, score.behind_best, score.sign_agreement))]
        for name, score in ranking.scores.items()
    ]
    rows[0][2] = ""
    table = markdown_table(["estimator", "correlation", "behind the best", "sign agreement"], rows)
    if ranking.ceiling is None:
        limit = "Every continuation earned alike, so there is nothing to correlate with."
    else:
        limit = f"Sampling noise limits the correlation to about {ranking.ceiling:.2f}."
    return (
        f"Against the ground truth of {ranking.turns} turns in {ranking.groups} groups, "
        f"with 95% intervals:\n\n{table}\n\n{limit}\n"
        f"Signs are compared on the {ranking.clear_turns} turns that are clearly good or bad."
    )


def _sections(found: Comparison) -> Iterator[str]:
    names = list(found.estimators)
    yield (
        f"{found.turns:,} turns of {found.episodes:,} episodes, "
        f"in {found.groups:,} groups of {found.steps:,} steps."
    )
    yield markdown_table(
        ["estimator", "turns with signal", "groups with signal", "mean", "variance"],
        [
            [
                name,
                *map(_share, (of.turns_with_signal, of.groups_with_signal)),
                f"{of.mean:+.3f}",
                f"{of.variance:.3f}",
            ]
            for name, of in found.estimators.items()
        ],
    )
    yield "State groups, the turns of one group in one state:"
    yield _state_groups(found.state_group_sizes, found.turns)
    if len(names) > 1:
        yield "Sign agreement, on the turns where both have signal:"
        rows = [[name, *map(_share, of.values())] for name, of in found.sign_agreement.items()]
        yield markdown_table(["", *names], rows)
    if found.disagreements:
        yield "The turns where they disagree most:"
        rows = [
            [
                *map(str, (turn.step, turn.group, turn.index, turn.turn + 1)),
                repr(turn.reply[-40:]),
                textwrap.shorten(
                    " ".join(f"{round(r, 9) + 0:.3g}" for r in turn.rewards), 40, placeholder=" ..."
                ),
                *(f"{advantage:+.2f}" for advantage in turn.advantages.values()),
            ]
            for turn in found.disagreements
        ]
        header = ["step", "group", "episode", "turn", "end of the reply", "rewards by turn"]
        yield markdown_table([*header, *names], rows)
    elif names[1:] and all({*of.values()} <= {None, 1} for of in found.sign_agreement.values()):
        yield "There are no turns that they push in opposite ways."
    if found.ground_truth is not None:
        yield ranking_report(found.ground_truth)


def _state_groups(sizes: Mapping[int, int], turns: int) -> str:
    counts, shares = ["state groups"], ["share of turns"]
    for low, high in _SIZES.values():
        inside = {size: count for size, count in sizes.items() if low <= size <= high}
        counts.append(f"{sum(inside.values()):,}")
        shares.append(_share(sum(size * count for size, count in inside.items()) / turns))
    return markdown_table(["size", *_SIZES], [counts, shares])


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    value, low, high = estimate
    return f"{value:.2f}" + ("" if low is None else f" ({low:.2f} to {high:.2f})")
