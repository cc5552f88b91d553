"""Starting the trainer and the engine where a recipe places them, and ending them."""

import os
from contextlib import AsyncExitStack, ExitStack, aclosing
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from agentrl.cluster.connection import connected
from agentrl.config.cluster import VISIBILITY, DeviceKind
from agentrl.config.placement import needs_ray, place
from agentrl.engines.batcher import default_cache_tokens
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.engines.protocol import PLAIN, Engine, Sampling
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.launch import plan_launch, refuse_sleeping_experts
from agentrl.engines.vllm.routing import routing_flags
from agentrl.engines.vllm.server import AttachedServer, LocalServer, Server
from agentrl.engines.vllm.sync import WeightSender
from agentrl.errors import InputError
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.devices.ascend_setup import require_compiler
from agentrl.model.devices.backend import claim_device, device_count, find_device
from agentrl.model.devices.compute import ComputeThread
from agentrl.model.families.check import open_checked_family
from agentrl.model.hf.files import (
    ModelFiles,
    open_weights,
    refuse_another_vocabulary,
    window,
)
from agentrl.model.hf.hub import refuse_adapters
from agentrl.model.kernels.selection import kernels_for
from agentrl.objects import objects_among
from agentrl.processes import INTERFACE_VARIABLES, LOOPBACK, LOOPBACK_INTERFACE
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.run.setup.run_setup import RunSetup
from agentrl.scorers.models import PROBE_ROOM
from agentrl.seeds import derive_seed
from agentrl.trainer.engine_copy import EngineCopy
from agentrl.trainer.group_weights import GroupWeights
from agentrl.trainer.rank import LocalTrainerGroup, Rank, RankSetup, TrainerGroup

if TYPE_CHECKING:
    from agentrl.cluster.reservation import Reservation

_PROBE = "Seven ships left the harbour at dawn, and 3 came back: how many are still at sea?"


class Launcher:
    """What it starts ends with `stack`. Ray is only touched off the main thread, since it would
    take over the signals there."""

    def __init__(
        self,
        setup: RunSetup,
        files: ModelFiles,
        chat: ChatFormat,
        max_context: int,
        compute: ComputeThread,
        stack: AsyncExitStack,
    ) -> None:
        self._setup, self._recipe, self._files, self._chat = setup, setup.recipe, files, chat
        self._max_context, self._compute, self._stack = max_context, compute, stack
        self._trains = setup.command != "eval"
        self._uses_vllm = self._recipe.engine.kind == "vllm" and setup.samples
        self._held = ExitStack()  # what the compute thread opened, and is to close
        stack.callback(lambda: compute.submit(self._held.close).result())
        self._reservation: Reservation | None = None

    async def start(self) -> tuple[TrainerGroup | None, Engine | None]:
        """Evaluation has no trainer, and SFT without evaluation has no engine."""
        if self._setup.command == "train":
            await self._compute.run(self._check_held_models)
        await self._compute.run(self._take_devices)
        if self._trains:
            require_compiler(self._device, self._recipe.trainer.compile)
        vllm = await self._start_vllm() if self._uses_vllm else None
        if vllm is not None and self._placement.colocated:
            await vllm.release()  # it measures the free memory as it starts, so it goes first
        trainers = await self._compute.run(self._start_trainers) if self._trains else None
        if not self._setup.samples:
            return trainers, None
        if vllm is None:
            return trainers, await self._compute.run(self._embedded, trainers)
        if trainers is not None:
            vllm.sync = self._sync(trainers)
        return trainers, vllm

    @property
    def bf16(self) -> bool:
        return self._recipe.trainer.uses_bf16(self._device)

    def _check_held_models(self) -> None:
        for key, model in self._recipe.held_models().items():
            try:
                open_checked_family(model, self._recipe.trainer.parallel)
                refuse_another_vocabulary(files := open_weights(model), self._files)
                refuse_adapters(files.folder)
                if (tokens := window(files.config)) < self._max_context:
                    raise InputError(
                        f"its window is {tokens:,}. Lower rollout.max_context to that."
                    )
            except InputError as error:
                raise InputError(f"{key}: {str(error).removeprefix('model.path: ')}") from error

    def _take_devices(self) -> None:
        recipe, wanted = self._recipe, self._recipe.cluster.device
        self._device: DeviceKind
        if needs_ray(recipe, self._trains) and (self._trains or self._uses_vllm):
            self._held.enter_context(connected(recipe))
            from agentrl.cluster.reservation import Reservation, cluster_device_kind

            self._device = wanted or cluster_device_kind()
            self._placement = place(recipe, self._device, self._trains)
            self._reservation = Reservation(self._device, self._placement.devices)
            self._held.callback(self._reservation.close)
            return
        if not recipe.engine.broadcasts_to_other_hosts:
            for name in set(INTERFACE_VARIABLES) - os.environ.keys():
                os.environ[name] = LOOPBACK_INTERFACE
                self._held.callback(os.environ.pop, name, None)
        self._device = find_device(wanted)
        self._placement = place(recipe, self._device, self._trains)
        needed, found = self._placement.devices, device_count(self._device)
        if self._device != "cpu" and needed > found:
            raise InputError(
                f"This recipe needs {needed} devices, and this machine shows {found}. "
                "--dry-run prints the placement."
            )

    def _start_trainers(self) -> TrainerGroup:
        recipe, loss = self._recipe, self._recipe.loss
        if loss.engine_correction is None:
            loss = loss.model_copy(update={"engine_correction": recipe.engine.default_correction})
        is_rl = self._setup.command == "train"
        of_rank = RankSetup(
            recipe.model,
            recipe.trainer,
            loss if is_rl else None,
            self._max_context + PROBE_ROOM * self._setup.has_scorers,
            self._device,
            sampling=Sampling.of(recipe.rollout) if is_rl else PLAIN,
            seed=recipe.run.seed,
            has_critic=self._setup.has_critic,
            max_gap=recipe.engine.gap_limit(self.bf16),
            objects=objects_among(loss.policy),
            scoring_models=list(recipe.held_models().values()) if is_rl else [],
        )
        if self._reservation is None:
            rank = Rank(of_rank, self._placement.trainer[0])
            self._held.callback(rank.close)
            return LocalTrainerGroup(rank)
        from agentrl.cluster.ranks import RayTrainerGroup

        trainers = RayTrainerGroup(self._reservation, self._placement.trainer)
        trainers.build(of_rank)
        return trainers

    async def _start_vllm(self) -> VllmEngine:
        config, colocated = self._recipe.engine, self._placement.colocated
        servers: list[Server] = [AttachedServer(url) for url in config.urls]
        refuse_sleeping_experts(self._device, colocated, self._files.family.experts)
        model, flags = str(self._files.folder), self._files.family.vllm_flags()
        replays = self._setup.command == "train" and self._recipe.trainer.replay_routing
        flags |= routing_flags(self._files.family, replays)
        # Another node has a cache of its own.
        download = self._recipe.model if self._recipe.cluster.address is not None else None
        for number, devices in enumerate(self._placement.servers):
            launch = plan_launch(
                config, model, self._max_context, self._device, self.bf16, colocated, flags
            )
            log = self._setup.directory.resolve() / "engine" / f"server-{number}.log"
            if self._reservation is None:
                servers.append(LocalServer(launch, _visible(self._device, devices), log))
            else:
                from agentrl.cluster.servers import RayServer

                servers.append(RayServer(self._reservation, launch, devices, log, download))
        # Level 2 drops the weights, and level 1 keeps them on the host, as is usual on Ascend.
        sleep_level = (1 if self._device == "npu" else 2) if colocated else 0
        decode, seeded = self._chat.decode, config.seeds_requests(self._device)
        names = self._recipe.model.path, model
        engine = VllmEngine(config, servers, decode, self._max_context, sleep_level, seeded, names)
        return await self._stack.enter_async_context(aclosing(engine))

    def _sync(self, trainers: TrainerGroup) -> WeightSender:
        config, probe = self._recipe.engine, self._chat.encode_text(_PROBE)[: self._max_context - 1]
        limit = config.gap_limit(self.bf16)
        return WeightSender(self._weights(trainers), config, self._sync_folder(), probe, limit)

    def _embedded(self, trainers: TrainerGroup | None) -> EmbeddedEngine:
        recipe = self._recipe
        is_own = isinstance(trainers, LocalTrainerGroup) and not recipe.trainer.offload.parameters
        if isinstance(trainers, LocalTrainerGroup) and is_own:
            model = trainers.rank.model
        else:
            kind = find_device(recipe.cluster.device)
            kernels = kernels_for(kind, self.bf16, recipe.trainer.kernels)
            build = Build(self._max_context, self.bf16, device=claim_device(kind), kernels=kernels)
            model = Decoder(self._files, build)
        refresh = None
        if trainers is not None and not is_own:
            here = LOOPBACK if self._reservation is None else self._reservation.own_address
            refresh = EngineCopy(model, self._weights(trainers), here).refresh
        return EmbeddedEngine(
            model,
            self._chat.decode,
            self._compute,
            self._max_context,
            recipe.engine.cache_tokens or default_cache_tokens(model, self._max_context),
            refresh=refresh,
        )

    def _weights(self, trainers: TrainerGroup) -> GroupWeights:
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        return GroupWeights(trainers, self._compute, self._recipe.engine, dtype)

    def _sync_folder(self) -> Path:
        run, shared = self._setup.directory.resolve(), self._recipe.engine.sync_dir
        if shared is None:
            return run / ".weights.partial"
        return Path(shared).expanduser().resolve() / f"agentrl-{derive_seed(str(run)):x}"


def _visible(kind: DeviceKind, devices: list[int]) -> list[str]:
    """The placement counts the devices that this process sees, which may be only some."""
    own = os.environ.get(VISIBILITY.get(kind, ""))
    return [own.split(",")[device] if own else str(device) for device in devices]
