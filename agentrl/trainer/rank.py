"""All that one trainer rank holds. Its methods are collective: every rank runs each of them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore, Store

from agentrl.config.cluster import DeviceKind
from agentrl.config.loss import LossConfig
from agentrl.config.scoring import POLICY, REFERENCE
from agentrl.config.training import ModelConfig, TrainerConfig
from agentrl.engines.protocol import PLAIN, Sampling
from agentrl.engines.vllm.standalone.agentrl_sync import Manifest
from agentrl.episode import Group
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.devices.backend import BACKENDS, claim_device
from agentrl.model.devices.parking import Parking
from agentrl.model.hf.export import FILE_BYTES, export_weights
from agentrl.model.hf.files import open_weights
from agentrl.model.hf.lora import write_adapter
from agentrl.model.kernels.check import needs_of, require_right_kernels
from agentrl.model.kernels.selection import kernels_for
from agentrl.model.parallel import Mesh
from agentrl.objects import OBJECTS
from agentrl.processes import LOOPBACK_INTERFACE
from agentrl.trainer.critic import Critic
from agentrl.trainer.frozen import FrozenModel, score_rows
from agentrl.trainer.head import score
from agentrl.trainer.outlet import Outlet, manifest_of
from agentrl.trainer.packing import Branch, expand
from agentrl.trainer.report import UpdateReport
from agentrl.trainer.rows import Floats, Targets
from agentrl.trainer.state_files import load_state
from agentrl.trainer.state_writing import Hashes, StateWriter
from agentrl.trainer.token_ids import TokenIds
from agentrl.trainer.trainer import ModelAtHand, Trainer

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class RankSetup:
    model: ModelConfig
    trainer: TrainerConfig
    loss: LossConfig | None
    """None for SFT."""
    max_context: int
    device: DeviceKind = "cpu"
    sampling: Sampling = PLAIN
    seed: int = 0
    has_critic: bool = False
    max_gap: float = np.inf
    objects: Mapping[str, object] = field(default_factory=dict)
    """Those that the loss names, since this may be another process."""
    scoring_models: Sequence[ModelConfig] = ()


def join_ranks(store: Store, rank: int, ranks: int, device: torch.device) -> None:
    kind = device.type
    backend = "gloo" if kind == "cpu" else f"{kind}:{BACKENDS[kind]},cpu:gloo"  # type: ignore[index]
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


class Rank:
    """Several must have joined each other first."""

    def __init__(self, setup: RankSetup, device_index: int = 0) -> None:
        self._setup, config, loss = setup, setup.trainer, setup.loss
        OBJECTS.update(setup.objects)
        device, bf16 = claim_device(setup.device, device_index), config.uses_bf16(setup.device)
        self._owns_group = config.is_sharded and not dist.is_initialized()
        if self._owns_group:  # FSDP does the offloading, and needs a group even of one
            os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
            join_ranks(HashStore(), 0, 1, device)
        files = open_weights(setup.model)
        build = Build(
            setup.max_context,
            bf16=bf16,
            checkpointing=config.activation_checkpointing,
            compile=config.compile,
            offload=config.offload.parameters,
            lora=config.lora,
            seed=setup.seed,
            device=device,
            kernels=kernels_for(setup.device, bf16, config.kernels),
            mesh=Mesh(config.parallel, setup.device) if config.is_sharded else Mesh(),
        )
        others = {model.path: open_weights(model) for model in setup.scoring_models}
        if device.type != "cpu":
            needs = needs_of(each.family for each in [files, *others.values()])
            dtype, shares = build.compute_dtype, config.share_prefixes
            require_right_kernels(build.kernels, device, dtype, shares, needs)
        if loss is not None and loss.kl and config.lora is None:
            others[REFERENCE] = files
        frozen = {n: FrozenModel(of, build, config.offload.reference) for n, of in others.items()}
        self._frozen, self.model = list(frozen.values()), Decoder(files, build)
        self._models: dict[str, ModelAtHand] = {name: each.at_hand for name, each in frozen.items()}
        self._models[POLICY] = lambda: nullcontext(self.model)
        if loss is not None and loss.kl:
            self._models.setdefault(REFERENCE, self._without_adapters)
        reference = self._models.get(REFERENCE) if loss and loss.kl else None
        self.trainer = Trainer(self.model, config, loss, setup.sampling, reference, setup.max_gap)
        models, self._critic = [self.model], None
        if setup.has_critic:
            models.append(Decoder(files, replace(build, value_head=True)))
            self._critic = Critic(models[-1], config)
        critics = [weight for model in models[1:] for weight in model.weights().values()]
        moments = [t for name, t in self._state().items() if "exp_avg" in name]
        self._policy_parking = Parking(self.model.weights().values(), build)
        self._parking = Parking([*critics, *moments], build)
        self.outlet = Outlet(self.model)
        self._writer = StateWriter(alone=not config.is_sharded)
        self._is_first = build.mesh.rank == 0

    def score(
        self, model: str, rows: Sequence[Targets], temperature: float
    ) -> tuple[list[Floats], int]:
        """As `score_rows`, under `policy`, `reference` or the model of that path."""
        self._fetch()
        with self._models[model]() as decoder:
            return score_rows(decoder, rows, temperature, self._setup.trainer)

    def values(self, groups: Sequence[Group]) -> list[list[float]]:
        assert self._critic is not None
        self._fetch()
        return self._critic.values(groups)

    def update(self, groups: Sequence[Group], schedule: float, version: int = 0) -> UpdateReport:
        """`schedule` is the share of the peak rates that this step uses."""
        self.trainer.optimizer.has_moved = False
        self._fetch()
        config = self._setup.trainer
        report = self.trainer.update(groups, schedule * config.lr, version)
        if self._critic is not None and not report.gap_too_wide:
            self.trainer.optimizer.has_moved = True  # the critic's state is part of the step
            peak = config.lr if config.critic_lr is None else config.critic_lr
            report.critic = self._critic.update(groups, schedule * peak)
        return report

    def abandon_update(self) -> bool:
        """After one that raised. Returns whether the last step's state is still whole."""
        self.trainer.optimizer.clear()
        # FSDP is left in the middle of a pass.
        return not (self.trainer.optimizer.has_moved or self._setup.trainer.is_sharded)

    def save(self, folder: Path) -> Hashes:
        self._fetch()
        return self._writer.write(self._state(), folder)

    def start_saving(self, folder: Path) -> Future[Hashes]:
        """The rank may train or park at once, and the checkpoint is of the state as it is now."""
        self._fetch()
        return self._writer.start(self._state(), folder)

    def load(self, folder: Path) -> None:
        self._fetch()
        # A fork may have a critic where its parent had none.
        load_state(self._state(), folder, not self._setup.trainer.is_sharded, optional="critic.")

    def park(self, but_policy: bool = False) -> None:
        """Leave the device to the engine, until the next call that needs it."""
        self._parking.park()
        if not but_policy:
            self._policy_parking.park()
        for model in self._frozen:
            model.parking.park()

    @torch.no_grad()
    def logprobs_of(self, ids: Sequence[int]) -> list[float]:
        self._policy_parking.fetch()
        row = Targets(TokenIds().continued(0, ids), np.arange(1, len(ids)))
        return list(score(self.model, expand([Branch(row, 0)]), 1.0).logprobs.tolist())

    def export(self, folder: Path, dtype: torch.dtype, file_bytes: int = FILE_BYTES) -> Hashes:
        self._policy_parking.fetch()
        return export_weights(self.model, folder, dtype, file_bytes)

    def write_weights(self, folder: Path, dtype: torch.dtype, file_bytes: int) -> None:
        """For an engine to read at once."""
        self._policy_parking.fetch()
        export_weights(self.model, folder, dtype, file_bytes, scratch=True)

    def write_adapter(self, folder: Path, base_model: str) -> None:
        self._policy_parking.fetch()
        tensors, lora = self.model.whole_adapters(), self._setup.trainer.lora
        if self._is_first and lora is not None:
            write_adapter(tensors, lora, base_model, folder)

    def manifest(self, bucket_bytes: int) -> Manifest:
        tensors = self.model.manifest(self.model.build.compute_dtype)
        return manifest_of(self.model.config, tensors, bucket_bytes)

    def send_weights(self, servers: Sequence[int], bucket_bytes: int) -> None:
        self._policy_parking.fetch()  # the engine may have the rest of the device
        self.outlet.send(servers, bucket_bytes)

    def close(self) -> None:
        self._writer.close()
        self.outlet.close()
        if self._owns_group:
            dist.destroy_process_group()

    def _fetch(self) -> None:
        """All of the state. What only reads the policy leaves AdamW's and the critic parked."""
        self._policy_parking.fetch()
        self._parking.fetch()

    @contextmanager
    def _without_adapters(self) -> Iterator[Decoder]:
        with self.model.without_adapters():
            yield self.model

    def _state(self) -> dict[str, Tensor]:
        critic = self._critic.optimizer.state() if self._critic else {}
        return self.trainer.optimizer.state() | {f"critic.{k}": v for k, v in critic.items()}


class TrainerGroup(Protocol):
    """The ranks, wherever they are. Use it on the compute thread."""

    def run(
        self, method: Callable[Concatenate[Rank, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """On every rank. Returns the first rank's result."""

    def start(self, method: Callable[[Rank, Path], Future[T]], folder: Path) -> Future[T]:
        """As `run`, for a method whose work goes on beside later ones."""

    def check(self) -> None:
        """Raises if a rank was lost. It may be called from any thread, and waits for no rank."""


@dataclass(frozen=True)
class LocalTrainerGroup:
    rank: Rank

    def run(
        self, method: Callable[Concatenate[Rank, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return method(self.rank, *args, **kwargs)

    def start(self, method: Callable[[Rank, Path], Future[T]], folder: Path) -> Future[T]:
        return method(self.rank, folder)

    def check(self) -> None:
        pass
