"""Counted: the bytes of a large recipe's checkpoint and export. `python -m benchmarks.scale.saving`

The sharding and the plans are the real ones, for a model on the meta device. A checkpoint is
counted on the first rank, whose shards are the largest.
"""

from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from agentrl.config.loading import load_recipe
from agentrl.model import decoder
from agentrl.model.building import Build
from agentrl.model.families import family_of
from agentrl.model.hf.export import FILE_BYTES, in_rounds, plan_files
from agentrl.model.hf.files import ModelFiles
from agentrl.model.parallel import Mesh
from agentrl.trainer.optimizer import Optimizer
from agentrl.trainer.state_writing import own_shards, room_for_copies, within
from benchmarks.model_shapes import config_of
from benchmarks.scale.sync import RECIPES


class SavingCounts(NamedTuple):
    """Bytes, of the rank that has the most."""

    copied: int
    """To the host, while training waits."""
    written_waiting: int
    """Of those, what the host has no room to keep."""
    written_in_background: int
    export_gathered: int
    """The whole model, which passes through each rank."""
    export_written: int
    export_on_host: int
    export_on_device: int
    """The largest gathered weight."""


def count_saving(
    name: str, free_host_bytes: float = 2**36, dtype: torch.dtype = torch.bfloat16
) -> SavingCounts:
    """`free_host_bytes` is a rank's share of its node's. `dtype` is the export's."""
    recipe = load_recipe(name)
    trainer, family = recipe.trainer, family_of(config_of(recipe.model.path))
    ranks = trainer.parallel.ranks
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        build = Build(
            2, lora=trainer.lora, device=torch.device("meta"), mesh=Mesh(trainer.parallel)
        )
        with patch.multiple(
            decoder, stored_shapes=lambda _: {}, load_weights=lambda *_, **__: None
        ):
            model = decoder.Decoder(ModelFiles(Path(), family, None, frozenset()), build)
        on_device = trainer.model_copy(update={"offload": type(trainer.offload)()})
        state = Optimizer(model, on_device).state()
        shards = own_shards(state, 0)
        staged = within(shards, room_for_copies(state, free_host_bytes))
    finally:
        dist.destroy_process_group()
    copied, later = (sum(shards[shard].nbytes for shard in of) for of in (shards, staged))
    files = plan_files(model.manifest(dtype), FILE_BYTES)
    sizes = [
        [sum(tensor.nbytes for tensor in file.tensors.values()) for file in together]
        for together in in_rounds(files, ranks)
    ]
    return SavingCounts(
        copied=copied,
        written_waiting=copied - later,
        written_in_background=later,
        export_gathered=sum(map(sum, sizes)) if ranks > 1 else 0,
        export_written=max(sum(sum(each[r : r + 1]) for each in sizes) for r in range(ranks)),
        export_on_host=max(map(max, sizes)),
        export_on_device=dtype.itemsize * max(each.numel() for each in model.weights().values()),
    )


def main() -> None:
    print("GB:", *SavingCounts._fields)
    for name in RECIPES:
        for dtype in (torch.float32, torch.bfloat16):
            counts = count_saving(name, dtype=dtype)
            print(f"{name}, {dtype}:", *(f"{each / 1e9:.1f}" for each in counts))


if __name__ == "__main__":
    main()
