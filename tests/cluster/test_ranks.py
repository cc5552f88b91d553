"""Real gloo ranks against one process, whose gradients test_gradients.py checks."""

import math

import numpy as np
import pytest
import torch
from families import write_family
from like_one_process import (
    LORA,
    LOSSES,
    OFFLOAD,
    assert_like_one_process,
    make_groups,
)
from ranks import (
    gloo_ranks,
    make_rank,
    micro_batches_with_free_memory,
    save_and_export,
    train,
    train_and_save,
)
from support import PLUGINS, episode_of
from sync_from_ranks import send_to

from agentrl.config.loss import LossConfig
from agentrl.config.training import ModelConfig
from agentrl.engines.protocol import Sampling
from agentrl.episode import Parent, played_turns
from agentrl.model.hf.weights import read_tensors, stored_shapes
from agentrl.trainer.balancing import in_rounds
from agentrl.trainer.packing import plan_trees
from agentrl.trainer.rows import mini_batch
from agentrl.trainer.state_files import load_state


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with gloo_ranks(4, tmp_path_factory.mktemp("four")) as on_all:
        yield on_all


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("model", ["untied", "tied"])
@pytest.mark.parametrize(
    "trainer",
    [
        {"parallel": {"fsdp": 2}},
        {"parallel": {"context": 2}, "activation_checkpointing": True},
        {"parallel": {"tensor": 2}},
        {"parallel": {"fsdp": 2}, **OFFLOAD},
        {"parallel": {"fsdp": 2}, **LORA},
    ],
    ids=["fsdp", "context", "tensor", "offload", "lora"],
)
def test_two_ranks_give_one_processes_gradients(two, folders, trainer, model, loss):
    assert_like_one_process(two, folders[model], trainer, LOSSES[loss], make_groups())


@pytest.mark.parametrize(
    ("model", "trainer", "loss"),
    [
        ("experts", {"parallel": {"fsdp": 2, "expert": 2}}, "token"),
        ("experts", {"parallel": {"context": 2, "expert": 2}}, "sequence"),
        ("experts", {"parallel": {"tensor": 2, "expert": 2}, "share_prefixes": False}, "token"),
        ("experts", {"parallel": {"fsdp": 2, "expert": 2}, **LORA}, "token"),
        ("tied", {"parallel": {"tensor": 2}, **LORA}, "token"),
        ("three-heads", {"parallel": {"context": 2}, "share_prefixes": False}, "token"),
        ("untied", {"parallel": {"replicas": 2}, "mini_batch_tasks": 1}, "token"),
    ],
)
def test_experts_and_other_combinations(two, folders, model, trainer, loss):
    assert_like_one_process(two, folders[model], trainer, LOSSES[loss], make_groups())


@pytest.mark.parametrize(
    ("model", "parallel", "loss"),
    [
        ("untied", {"fsdp": 2, "context": 2}, "token"),
        ("tied", {"fsdp": 2, "context": 2}, "sequence"),
        ("three-heads", {"context": 4}, "sequence"),
        ("untied", {"replicas": 2, "fsdp": 2}, "sequence"),
        ("tied", {"context": 2, "tensor": 2}, "token"),
        ("experts", {"fsdp": 4, "expert": 2}, "token"),
        ("experts", {"fsdp": 2, "tensor": 2, "expert": 2}, "sequence"),
    ],
)
def test_four_ranks_give_one_processes_gradients(four, folders, model, parallel, loss):
    trainer = {"parallel": parallel}
    assert_like_one_process(four, folders[model], trainer, LOSSES[loss], make_groups())


@pytest.mark.parametrize("length", [1, 7, 13])
def test_one_short_row_on_many_ranks(two, four, folders, length):
    """Some context ranks hold no target or only padding, and some data ranks only a filler."""
    groups = [[episode_of((list(range(1, length + 1)), [5], 1.0))]]
    for on_all, parallel in [(two, {"context": 2}), (two, {"fsdp": 2}), (four, {"context": 4})]:
        trainer = {"parallel": parallel}
        assert_like_one_process(on_all, folders["untied"], trainer, LOSSES["token"], groups)


@pytest.mark.parametrize("parallel", ["fsdp", "context", "tensor"])
def test_a_critic_and_kl_in_the_reward(two, folders, parallel):
    groups, loss = make_groups(), LossConfig(kl=0.1, kl_in="reward")
    for turn, target in zip(
        played_turns(groups), np.random.default_rng(0).normal(size=18), strict=True
    ):
        turn.scores["value_target"] = target
    trainer, setup = {"parallel": {parallel: 2}}, {"has_critic": True}
    assert_like_one_process(two, folders["tied"], trainer, loss, groups, setup)


@pytest.mark.parametrize("parallel", ["fsdp", "context", "tensor"])
def test_a_teacher_branches_and_a_loss_over_whole_episodes(two, folders, parallel):
    groups, loss = (
        make_groups(),
        LossConfig(policy=f"{PLUGINS}:whole_episode_loss", sequence="episode"),
    )
    for index, episode in enumerate(groups[0]):
        episode.index, episode.parent = index, Parent(0, 1) if index == 2 else None
    trainer = {"parallel": {parallel: 2}, "offload": {"reference": True}, "micro_batch_tokens": 20}
    setup = {"scoring_models": [ModelConfig(path=str(folders["tied"]))]}
    assert_like_one_process(two, folders["untied"], trainer, loss, groups, setup)


def test_bf16_on_ranks_is_near_fp32(two, folders):
    trainer = {"parallel": {"context": 2}, "precision": "bf16"}
    with pytest.raises(AssertionError):  # it really computes in bf16
        assert_like_one_process(two, folders["tied"], trainer, LOSSES["token"], make_groups())
    exact = train(folders["tied"], {}, LossConfig(), make_groups())[0][0]
    rounded = two(train, folders["tied"], trainer, LossConfig(), make_groups())[0][0][0]
    first, second = (
        np.concatenate([g.ravel() for g in each.values()]) for each in (exact, rounded)
    )
    assert np.linalg.norm(first - second) < 0.05 * np.linalg.norm(first)


def test_a_nan_on_one_rank_makes_all_skip_the_update(two, folders, tmp_path):
    groups = [[episode_of(([1, 2], [3], 1.0)), episode_of(([4, 5], [6], math.nan))]]
    arguments = folders["untied"], {"parallel": {"fsdp": 2}}, LossConfig()
    results = two(train_and_save, *arguments, groups, None, tmp_path / "a")
    _, untouched = two(train_and_save, *arguments, [], None, tmp_path / "b")[0]
    for report, weights in results:
        assert (report.counters.updates, report.counters.nonfinite_updates) == (0, 1)
        assert all(np.array_equal(weights[name], untouched[name]) for name in weights)


@pytest.mark.parametrize(
    ("model", "trainer"),
    [
        ("untied", {"parallel": {"fsdp": 2}, **OFFLOAD}),
        ("tied", {"parallel": {"tensor": 2}}),
        ("experts", {"parallel": {"fsdp": 2, "expert": 2}}),
    ],
)
def test_checkpoints_move_between_two_ranks_and_one(two, folders, tmp_path, model, trainer):
    def on_one(*arguments):
        return train_and_save(folders[model], {"lr": 1e-2}, LossConfig(), *arguments)[1]

    def on_two(*arguments):
        config = {"lr": 1e-2} | trainer
        return two(train_and_save, folders[model], config, LossConfig(), *arguments)[0][1]

    results = []
    for name, order in {"plain": [on_one] * 3, "mixed": [on_two, on_one, on_two]}.items():
        start = None
        for step, run in enumerate(order):
            weights = run(make_groups()[step % 2 :], start, start := tmp_path / f"{name}{step}")
        results.append(weights)
    for name, weight in results[0].items():
        # Adam gives a gradient that is all rounding a full step, so a few numbers may differ.
        assert np.median(np.abs(results[1][name] - weight)) < 1e-5, name


@pytest.mark.parametrize(
    ("model", "trainer"),
    [
        ("untied", {"parallel": {"replicas": 2, "fsdp": 2}}),
        ("tied", {"parallel": {"context": 2, "tensor": 2}, **LORA}),
        ("experts", {"parallel": {"fsdp": 2, "tensor": 2, "expert": 2}}),
        ("gemma3", {"parallel": {"fsdp": 4}}),
    ],
)
def test_each_rank_writes_its_share(four, folders, family_folder, tmp_path, model, trainer):
    folder = folders.get(model) or family_folder(model)
    written = four(save_and_export, folder, trainer, tmp_path)
    assert all(written) and max(map(len, written)) - min(map(len, written)) <= 1
    alone = make_rank(folder, trainer | {"parallel": {}}, None)
    exported = dict(read_tensors(tmp_path, stored_shapes(tmp_path)))
    tower = read_tensors(folder, list(alone.model.carried(torch.bfloat16)))
    expected = {name: tensor.bfloat16() for name, tensor in tower}
    expected |= alone.model.whole_tensors(torch.bfloat16)
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)

    state = {name: torch.full_like(t, math.nan) for name, t in alone._state().items()}
    load_state(state, tmp_path / "state", alone=True)
    torch.testing.assert_close(state, alone._state(), rtol=0, atol=0)
    sizes = [file.stat().st_size for file in tmp_path.glob("state/*.distcp")]
    assert len(sizes) == 4 and max(sizes) < 2 * min(sizes)


def test_a_rank_that_cannot_write_fails_all_and_hangs_none(two, folders, tmp_path):
    for saving, exporting in two(
        save_and_export, folders["tied"], {"parallel": {"fsdp": 2}}, tmp_path, 1
    ):
        assert "No space left" in saving and "Cannot write" in exporting
    assert not [*tmp_path.glob("state/.metadata"), *tmp_path.glob("*.json")]


def test_ranks_get_equally_many_micro_batches_of_like_cost():
    rng = np.random.default_rng(0)
    lengths = [500, 20, 30, 480, 40, 250, 260, 25, 35]
    groups = [[episode_of((rng.integers(99, size=n).tolist(), [1], 1.0))] for n in lengths]
    rows = mini_batch(groups, None).rows
    trees = in_rounds(plan_trees(rows, 10**4, share=True), ranks=2, width=1024)
    costs = [sum(branch.keys for branch in tree) for tree in trees]
    assert len(trees) == 2 and max(costs) < 0.65 * sum(lengths)
    trees = in_rounds(plan_trees(rows, 1, share=True), ranks=4, width=1024)
    assert sorted(id(row) for tree in trees for row, _ in tree) == sorted(map(id, rows))
    sizes = [sum(branch.keys for branch in tree) for tree in trees]
    assert sizes == [*sorted(lengths, reverse=True), 0, 0, 0]


def test_the_rank_with_the_least_free_memory_sizes_the_micro_batches(two, folders):
    rng = np.random.default_rng(0)
    groups = [[episode_of(([390], rng.integers(400, size=200).tolist(), 1.0)) for _ in range(40)]]
    arguments = folders["tied"], {"parallel": {"fsdp": 2}}, groups
    ample, uneven, tight = (
        two(micro_batches_with_free_memory, *arguments, free)
        for free in ([1e12, 1e12], [1e12, 0], [0, 0])
    )
    assert ample == [2, 2] and uneven == tight and min(tight) >= 40 * 200 / 1024


@pytest.mark.parametrize("parallel", ["fsdp", "context", "tensor"])
def test_truncated_sampling_gives_one_processes_gradients(two, folders, parallel):
    trainer, setup = {"parallel": {parallel: 2}}, {"sampling": Sampling(0.8, top_k=50, top_p=0.9)}
    assert_like_one_process(two, folders["tied"], trainer, LOSSES["token"], make_groups(), setup)


@pytest.mark.parametrize(
    ("servers", "senders"),
    [(["bcc"], [[0, 1]]), (["cc", "ab", "d"], [[0], [], [1]])],
)
def test_every_worker_gets_the_whole_model_with_its_tower(
    two, tiny_model, tmp_path, servers, senders
):
    folder = write_family(tmp_path / "m", "qwen3_5", tiny_model)
    assert two(send_to, folder, servers)[0] == (len("".join(servers)), senders)
