"""Counts for the large recipes, and the step times that they imply. `python -m benchmarks.scale`

docs/large-recipes.md has the method. "Before" is today's code with sync by files, the experts'
loop and serial refills.
"""

import argparse
import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from transformers.utils.logging import disable_progress_bar

from agentrl.config.loading import load_recipe
from benchmarks.scale.estimate import Counts, Ideal, Step, estimate, ideal_of
from benchmarks.scale.experts import PassCounts, Path, count_pass
from benchmarks.scale.offload import count_offload
from benchmarks.scale.rates import MEANINGS, Rates
from benchmarks.scale.saving import count_saving
from benchmarks.scale.servers import ServerCosts
from benchmarks.scale.sync import RECIPES, SyncCounts, count_sync, own_nodes
from benchmarks.scale.update import time_update

_SERIAL_STEPS = 3  # serial refills learn nothing from earlier steps


class Result(NamedTuple):
    counts: Counts
    doubled: SyncCounts
    """On twice the nodes."""
    by_files: SyncCounts
    passes: dict[Path, PassCounts]
    """Empty for a model without experts."""
    optimizer_steps: int
    ideal: Ideal
    now: Step
    before: Step

    def copies(self, field: str) -> int:
        """Of offload and parking, in a training step."""
        optimizer, parking = (getattr(each, field) for each in self.counts.offload)
        return int(self.optimizer_steps * optimizer + parking)

    @property
    def ratio(self) -> float:
        return self.now.seconds / self.ideal.seconds


def measure(name: str, rates: Rates, steps: int) -> Result:
    recipe, nodes = load_recipe(name), own_nodes(name)
    paths: list[Path] = ["cuda", "loop", "npu"] if find_spec("torch_npu") else ["cuda", "loop"]
    has_experts = recipe.trainer.parallel.expert > 1
    passes = {path: count_pass(recipe, path) for path in paths if has_experts}
    sync, none = count_sync(name, nodes), PassCounts(0, 0)
    # CUDA's count is charged, so that the estimate is the same with and without torch_npu.
    now = Counts(sync["auto"], count_offload(recipe), count_saving(name), passes.get("cuda", none))
    before = now._replace(sync=sync["files"], experts=passes.get("loop", none))
    costs, update = ServerCosts.of(recipe, rates), time_update(recipe, rates)
    return Result(
        now,
        count_sync(name, 2 * nodes)["auto"],
        sync["files"],
        passes,
        update.optimizer_steps,
        ideal_of(recipe, costs, update),
        estimate(recipe, now, costs, update, rates, steps),
        estimate(recipe, before, costs, update, rates, min(steps, _SERIAL_STEPS), serial=True),
    )


def counted(result: Result) -> dict[str, str]:
    sync, saving, sampling = result.counts.sync, result.counts.saving, result.now.sampling
    gigabytes = {
        "to disk in a sync": sync.disk,
        "to disk in a sync, before": result.by_files.disk,
        "that a rank sends in a sync": sync.rank_sent,
        "that it sends on twice the nodes": result.doubled.rank_sent,
        "offloaded and parked": result.copies("pinned_bytes") + result.copies("pageable_bytes"),
        "copied while a save blocks": saving.copied,
        "written while a save blocks": saving.written_waiting,
    }
    return {
        **{f"GB {name}": f"{size / 1e9:.1f}" for name, size in gigabytes.items()},
        "Blocking copies and waits in a step": str(result.copies("blocking")),
        "Copies that do not block": f"{result.copies('queued'):,}",
        "Rounds of sampling": f"{sampling.rounds:.2f}",
        "Rounds of sampling, before": f"{result.before.sampling.rounds:.2f}",
        "Groups played for each one trained": f"{sampling.played_per_used:.2f}",
        **{f"Operators in a pass, {path}": f"{n.operators:,}" for path, n in result.passes.items()},
        **{f"Waits in a pass, {path}": str(n.waits) for path, n in result.passes.items()},
    }


def estimated(result: Result) -> dict[str, str]:
    ideal = result.ideal
    seconds = result.now.terms | {
        "step": result.now.seconds,
        "step, before": result.before.seconds,
        "ideal: the longest episode": ideal.tail,
        "ideal: other decoding": ideal.decoding,
        "ideal step": ideal.seconds,
    }
    cells = {name.capitalize(): f"{each:.1f}" for name, each in seconds.items()}
    return cells | {"Step over ideal": f"{result.ratio:.2f}"}


def conditions(result: Result) -> dict[str, bool | None]:
    """Each is None where it was not counted."""
    sync, passes = result.counts.sync, result.passes
    return {
        "A sync writes no byte to disk": sync.disk == 0,
        "Doubling the nodes raises no rank's bytes": all(
            many <= few for many, few in zip(result.doubled, sync, strict=True)
        ),
        "A step waits for at most 1.3 rounds": result.now.sampling.rounds <= 1.3,
        "An NPU's experts take no more operators than CUDA's": (
            passes["npu"].operators <= passes["cuda"].operators if "npu" in passes else None
        ),
        "Under 50 copies block": result.copies("blocking") < 50,
        "The estimate is within 1.5x of the ideal": result.ratio <= 1.5,
    }


def show(title: str, columns: Mapping[str, Mapping[str, str]]) -> None:
    """As a Markdown table."""
    names = dict.fromkeys(name for cells in columns.values() for name in cells)
    rows = [[name, *(cells.get(name, "") for cells in columns.values())] for name in names]
    rows.insert(0, [title, *columns])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    print(*("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows), "", sep="\n")


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--recipe", action="append", choices=RECIPES, help="by default, all")
    parser.add_argument("--steps", type=int, default=10, help="to simulate, from a run's start")
    for name, default in Rates._field_defaults.items():
        meaning = f"{MEANINGS[name]} ({default:g})"
        parser.add_argument(f"--{name}", type=_positive, default=default, help=meaning)
    given = parser.parse_args(arguments)
    if given.steps < 1:
        parser.error("--steps must be at least 1")
    rates = Rates._make(getattr(given, name) for name in Rates._fields)
    disable_progress_bar()
    values = {f"--{name}": f"{rate:g}" for name, rate in rates._asdict().items()}
    show("Assumed", {"Rate": values, "Meaning": {f"--{n}": text for n, text in MEANINGS.items()}})

    results = {name: measure(name, rates, given.steps) for name in given.recipe or RECIPES}
    show("Counted", {name: counted(result) for name, result in results.items()})
    show("Estimated, in seconds", {name: estimated(result) for name, result in results.items()})
    words = {True: "yes", False: "NO", None: ""}
    verdicts = {
        name: {condition: words[holds] for condition, holds in conditions(result).items()}
        for name, result in results.items()
    }
    show("Does it hold?", verdicts)
    if not find_spec("torch_npu"):
        print("An NPU's experts were not counted. That needs torch_npu, as in .venv-npu.")


if __name__ == "__main__":
    main()
