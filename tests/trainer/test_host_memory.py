"""AdamW's moments in blocks on the host, and parked weights."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from like_one_process import make_groups
from ranks import make_rank
from support import write_model

from agentrl.config.loss import LossConfig
from agentrl.model.devices import pinned


@given(st.lists(st.integers(0, 2**31), max_size=60))
def test_each_piece_has_a_place_of_its_own(sizes):
    blocks = pinned.pack(sizes)
    found = {n: place.stop - place.start for block in blocks for n, place in block.places.items()}
    assert found == dict(enumerate(sizes))
    for block in blocks:
        edges = [edge for place in block.places.values() for edge in (place.start, place.stop)]
        assert edges == sorted(edges) and edges[-1] <= block.size


def test_little_is_lost_to_rounding_blocks_up():
    """Of Qwen3-1.7B's moments."""
    layer = [2048 * 2048] * 2 + [2048 * 1024] * 2 + [2048 * 6144] * 3 + [2048, 2048, 128, 128]
    sizes = [8 * count for count in [151936 * 2048, *28 * layer]]
    taken = [2 ** (block.size - 1).bit_length() for block in pinned.pack(sizes)]
    assert len(taken) < 50 and sum(taken) < 1.05 * sum(sizes)


@pytest.mark.parametrize("fused", [True, False])
def test_blocks_and_parking_change_no_bit(tiny_model, tmp_path, monkeypatch, fused):
    folder = write_model(tmp_path, tiny_model, head_dim=8)
    monkeypatch.setattr(pinned, "_LEAST_BLOCK_BYTES", 2**12)

    def state(offload):
        trainer = {"lr": 1e-2, "weight_decay": 0.1, "offload": {"optimizer": offload}}
        rank = make_rank(folder, trainer | {"kernels": {"adamw": fused}}, LossConfig())
        for _ in range(2):
            if offload:
                rank.park()
                rank.logprobs_of([1, 2, 3])  # a sync's probe, while the engine has the device
                assert rank._parking._is_parked
            rank.update(make_groups(), 1.0)
        return {name: each.tolist() for name, each in rank.trainer.optimizer.state().items()}

    assert state(offload=True) == state(offload=False)
