"""What a recipe would do, with no weights loaded and no accelerator."""

import shlex
from collections.abc import Iterable, Iterator, Mapping

from agentrl.config.cluster import DeviceKind
from agentrl.config.engine import EngineConfig
from agentrl.config.placement import Placement, needs_ray, place
from agentrl.config.playing import DEFAULT_CONTEXT
from agentrl.config.schema import Recipe
from agentrl.config.stored import recipe_text
from agentrl.config.training import TrainerConfig
from agentrl.engines.vllm.launch import EXTENSION_FOLDER, plan_launch, refuse_sleeping_experts
from agentrl.engines.vllm.routing import routing_flags
from agentrl.engines.vllm.standalone.agentrl_routes import Place, plan_route
from agentrl.errors import AbsentError, InputError
from agentrl.model.devices.backend import find_device
from agentrl.model.families import Family
from agentrl.model.families.check import open_checked_family
from agentrl.model.hf.files import open_tokenizer, tokenizer_folder
from agentrl.preflight.memory_estimate import (
    TrainerEstimate,
    device_capacity,
    engine_bytes,
    require_engines_room,
)
from agentrl.rollout.conversations import check_agent
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.run.runtime import max_context
from agentrl.run.setup.checks import needs_critic, refuse_idle_keys
from agentrl.run.setup.mixed_env import MixedEnv
from agentrl.trainer.losses import PolicyLoss
from agentrl.trainer.memory import RESERVE


def describe_run(
    recipe: Recipe, steps: int | None, members: list[MixedEnv], absent: list[str]
) -> Iterator[str]:
    """`absent` has what could not be found on this machine, and was left unchecked."""
    refuse_idle_keys(recipe)
    PolicyLoss(recipe.loss)
    family, teachers, degrees = None, [], recipe.trainer.parallel
    device = recipe.cluster.device or find_device(None)
    try:
        held = {model.path: model for model in recipe.held_models().values()}
        teachers = [open_checked_family(model, degrees) for model in held.values()]
        family = open_checked_family(recipe.model, degrees)
    except AbsentError as error:
        absent = [*absent, f"{error} So there is no estimate of memory."]
    context = recipe.rollout.max_context or DEFAULT_CONTEXT
    placement = place(recipe, device)
    if family is not None:
        refuse_sleeping_experts(device, placement.colocated, family.experts)
        context = max_context(recipe, family.config)
        absent = [*absent, *_check_template(recipe, family, members)]

    yield recipe_text(recipe)
    if family is not None:
        passed = f"{family.source.model_type}: packed and shared rows give what plain ones do"
        yield from _section("Model", [passed])
    yield from _section("Placement", _placement(recipe, placement, device, context, family))
    yield from _section("Tokens", _budget(recipe, steps, context, members))
    if absent:
        yield from _section("Not checked", absent)
    if family is not None:
        memory = _memory(recipe, family, teachers, device, context, placement.colocated)
        yield from _section("Memory", memory)


def _check_template(recipe: Recipe, family: Family, members: list[MixedEnv]) -> Iterator[str]:
    """Yields what it could not check."""
    model = recipe.model
    if not ((folder := tokenizer_folder(model)) / "tokenizer_config.json").is_file():
        yield f"{model.path} has no tokenizer here, so its chat template was not checked."
        return
    chat = ChatFormat(
        *open_tokenizer("model.path", folder, model, family.source), model.template_options
    )
    for member in members:
        check_agent(member.make_agent(), member.recipe.agent, chat)


def _section(title: str, lines: Iterable[str]) -> Iterator[str]:
    yield title
    yield from (f"  {line}" for line in lines)
    yield ""


def _placement(
    recipe: Recipe, placed: Placement, device: DeviceKind, context: int, family: Family | None
) -> Iterator[str]:
    ray = recipe.cluster.address or ("started here" if needs_ray(recipe, True) else "not needed")
    degrees = ", ".join(f"{name} {n}" for name, n in recipe.trainer.parallel if n > 1)
    yield f"{placed.devices} x {device}; Ray: {ray}"
    yield f"trainer on {_ranges(placed.trainer)}: {degrees or 'one rank'}"
    engine = recipe.engine
    if engine.kind == "embedded":
        yield "engine: embedded" + (", on a whole copy of the model" if degrees else "")
        return
    yield from (f"vLLM server on {_ranges(devices)}" for devices in placed.servers)
    yield from (f"vLLM server at {url}" for url in engine.urls)
    if placed.colocated:
        yield "colocated: the trainer and the engine take turns"
    yield f"weights go by {_transport(engine, placed, device)}"
    if engine.urls:
        engine = EngineConfig(kind="vllm", python="python")
    bf16 = recipe.trainer.uses_bf16(device)
    replays = recipe.trainer.replay_routing
    flags = {} if family is None else family.vllm_flags() | routing_flags(family, replays)
    launch = plan_launch(engine, recipe.model.path, context, device, bf16, placed.colocated, flags)
    variables = {"PYTHONPATH": str(EXTENSION_FOLDER)} | launch.variables
    # A recipe's own variables may be secrets.
    shown = (
        f"{k}={'...' if k in engine.variables else shlex.quote(v)}" for k, v in variables.items()
    )
    yield f"a server starts as: {' '.join(shown)} {shlex.join(launch.command)}"


def _transport(engine: EngineConfig, placed: Placement, device: DeviceKind) -> str:
    if engine.syncs_by_files:
        return f"files, in {engine.sync_dir or 'the run folder'}"
    # Only the cluster knows which node a worker gets, so each case is planned, the nearest first.
    rank = Place(machine="own", device="own", collectives="")
    workers = [rank] * (placed.colocated and device != "cpu")
    workers += [Place(machine=node, device="other", collectives="") for node in ("own", "other")]
    route = plan_route([rank], workers, 0, 1, engine.sync)
    near = "shared memory on a trainer's node", "memory handles on a trainer's device"
    pairs = zip(route["feeders"], route["handles"], strict=True)
    ways = ("broadcast" if feeder is None else near[handle] for feeder, handle in pairs)
    return ", or else ".join(dict.fromkeys(ways))


def _budget(
    recipe: Recipe, steps: int | None, context: int, members: list[MixedEnv]
) -> Iterator[str]:
    rollout = recipe.rollout
    roles = {len(own.players.policy_roles) if own.players else 1 for own in members} or {1}
    episodes = rollout.tasks_per_step * rollout.group_size * max(roles)
    limits = (member.rollout for member in recipe.members().values())
    longest = max(limits, key=lambda own: own.max_turns * own.max_turn_tokens)
    replies = longest.max_turns * longest.max_turn_tokens
    count = "up to " * (len(roles) > 1) + f"{episodes:,}"
    yield f"{count} episodes a step" + (f", for {steps:,} steps" if steps else "")
    yield f"an episode samples up to {replies:,}, in {longest.max_turns} turn(s)"
    if replies < context:
        yield f"that leaves {context - replies:,} of {context:,} for the prompt and observations"
    else:
        yield f"the context of {context:,} can fill before the last turn"
    yield f"a step holds up to {episodes * context:,} in one row an episode, before sharing"


def _memory(
    recipe: Recipe,
    family: Family,
    teachers: list[Family],
    device: DeviceKind,
    context: int,
    colocated: bool,
) -> Iterator[str]:
    """After its last line it raises, if something does not fit."""
    capacity, misfits = None, list[str]()
    if device != "cpu":
        capacity, source = device_capacity(device)
        yield f"a device has {capacity / 2**30:.0f} GiB ({source})"
        yield f"{RESERVE:.0%} stays in reserve, which leaves {(1 - RESERVE) * capacity / 2**30:.1f}"
    elif recipe.cluster.device is None:
        yield "planned for CPUs; to see if it fits a device, add cluster.device=npu or cuda"
    trainer = TrainerEstimate.of(
        recipe, family, device, context, needs_critic(recipe), capacity, teachers
    )
    parameters = trainer.parameters
    yield f"{parameters.total:,} parameters, {parameters.trained:,} of them trained"
    yield f"a micro-batch holds up to {trainer.micro_batch_tokens:,} tokens"
    yield _sizes("each trainer rank", trainer.parts)
    if capacity is not None and sum(trainer.parts.values()) > (1 - RESERVE) * capacity:
        ways = ", ".join(_ways_to_save(recipe.trainer))
        misfits.append(f"By this estimate, which errs high, the trainer does not fit: try {ways}.")
    if device != "cpu" and any(trainer.on_host.values()):
        yield _sizes("each rank's offload, on the host", trainer.on_host)
    copy = f"{trainer.checkpoint / 2**30:.1f} GiB"
    yield f"each rank's copy for a checkpoint, on the host: {copy}, or what it has room for"
    if recipe.engine.kind == "vllm" and not recipe.engine.urls:
        parts = engine_bytes(recipe, family, parameters, device, context)
        yield _sizes("each engine device, at least", parts)
        if recipe.cluster.device != "cpu":  # a laptop may be checking a cluster's recipe
            require_engines_room(recipe.engine, parts, device, colocated)
        if capacity is not None and colocated and not recipe.engine.syncs_by_files:
            both = {"trainer": trainer.parts.get("weights", 0), "engine": parts["weights"]}
            yield _sizes("the weights on a shared device, in a sync", both)
            if sum(both.values()) > (1 - RESERVE) * capacity:
                ways = "engine.sync=files, a higher engine.tensor_parallel"
                misfits.append(f"A sync on a shared device does not fit: try {ways}.")
    if misfits:
        raise InputError("\n".join(misfits))


def _ways_to_save(trainer: TrainerConfig) -> list[str]:
    is_open = {
        "a lower trainer.micro_batch_tokens": trainer.micro_batch_tokens is not None,
        "trainer.activation_checkpointing": not trainer.activation_checkpointing,
        "trainer.offload.optimizer": not (trainer.offload.optimizer or trainer.lora),
        "trainer.offload.parameters": not trainer.offload.parameters,
        "more ranks": True,
    }
    return [way for way in is_open if is_open[way]]


def _sizes(title: str, parts: Mapping[str, float]) -> str:
    listed = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in parts.items() if size)
    return f"{title}: {sum(parts.values()) / 2**30:.1f} GiB ({listed})"


def _ranges(devices: list[int]) -> str:
    starts = [d for d in devices if d - 1 not in devices]
    ends = [d for d in devices if d + 1 not in devices]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
