"""The large recipes' benchmark counts rightly, and its estimates follow from its rates."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from agentrl.config.loading import load_recipe
from benchmarks import model_shapes
from benchmarks.scale import sync
from benchmarks.scale.__main__ import main
from benchmarks.scale.offload import count_offload
from benchmarks.scale.sampling import simulated
from benchmarks.scale.servers import ServerCosts, TimedEngine

PARAMETERS, TENSORS = 1_720_574_976, 310  # Qwen3-1.7B's


def test_offload_blocks_seldom_and_only_thanks_to_pinned_memory():
    optimizer, parking = count_offload(load_recipe("wordle/qwen3-1.7b"))
    # There and back for half of the model: two moments, or the policy and the reference, in fp32.
    assert optimizer.pinned_bytes == parking.pinned_bytes == 2 * 8 * PARAMETERS // 2
    assert 4 * optimizer.blocking + parking.blocking < 50 and parking.queued == 4 * TENSORS
    unpinned = load_recipe("wordle/qwen3-1.7b", {"trainer.kernels.pinned_memory": False})
    for slow, fast in zip(count_offload(unpinned), (optimizer, parking), strict=True):
        assert slow == (fast.blocking + fast.queued, 0, 0, fast.pinned_bytes)


@pytest.mark.parametrize(("requests", "cache", "waves"), [(4, 1e9, 1), (2, 1e9, 2), (4, 300, 4)])
def test_a_simulated_server_takes_what_fits_at_once(requests, cache, waves):
    changes = {"rollout.max_turns": 1, "rollout.max_turn_tokens": 32}
    recipe = load_recipe("wordle/qwen3-1.7b", changes | {"engine.max_requests": requests})

    async def four_replies():
        engine = TimedEngine(recipe, ServerCosts(7, 3, 0.5, cache), 0)
        engine.seeds = {group: {0} for group in range(4)}
        asked = (SimpleNamespace(group=group) for group in range(4))
        await asyncio.gather(*(engine.take_time(each, random.Random(0)) for each in asked))
        return asyncio.get_running_loop().time()

    keys = sum(200 + token + 0.5 for token in range(32))
    expected = waves * 32 * 7 + 4 * (232 * 3 + keys * 0.5)
    assert simulated(four_replies()) == pytest.approx(expected)


def test_a_run_on_two_layers_charges_for_the_disk_and_for_serial_refills(monkeypatch, capsys):
    kind, (_, *sizes) = model_shapes._SHAPES["Qwen3-30B-A3B"]
    monkeypatch.setitem(model_shapes._SHAPES, "Qwen3-30B-A3B", (kind, (2, *sizes)))
    monkeypatch.setattr(sync, "_bucket_bytes", sync._bucket_bytes.__wrapped__)  # not its cache
    main(["--recipe", "math/dapo-qwen3-30b-a3b", "--steps", "1", "--disk", "1e8"])
    lines = (line.split("|") for line in capsys.readouterr().out.splitlines() if "|" in line)
    shown = {name.strip(): value.strip() for _, name, value, *_ in lines}

    def number(name):
        return float(shown[name].replace(",", ""))

    assert shown["A sync writes no byte to disk"] == shown["Under 50 copies block"] == "yes"
    assert shown["A step waits for at most 1.3 rounds"] == "NO"  # the first knows no rate yet
    assert number("Rounds of sampling") < number("Rounds of sampling, before")
    assert number("Operators in a pass, cuda") < number("Operators in a pass, loop")
    assert number("Ideal step") < number("Step") < number("Step, before")
    assert number("Syncing") < 1 and number("Step, before") > 10 * number(
        "GB to disk in a sync, before"
    )
