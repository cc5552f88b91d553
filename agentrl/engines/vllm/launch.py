"""The command that starts a vLLM server, and the settings that it refuses."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentrl.config.cluster import HCCL_DEFAULTS, DeviceKind
from agentrl.config.engine import EngineConfig
from agentrl.errors import InputError
from agentrl.processes import LOOPBACK

EXTENSION_FOLDER = Path(__file__).with_name("standalone")

_SERVER = "vllm.entrypoints.openai.api_server"
_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # opens the routes for pausing, sleeping and loading
    "VLLM_API_KEY": "",  # one that is exported is for another server
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": LOOPBACK,  # unless its workers are on several machines
}
_VARIABLES_BY_DEVICE = {
    "cpu": {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_MLA_DISABLE": "1",  # a CPU has no kernel for latent attention
        "TORCH_COMPILE_DISABLE": "1",  # even an eager vLLM compiles a few functions, slowly
    },
    "cuda": {},
    # Weights in Ascend's NZ format cannot be updated in place.
    "npu": {"VLLM_ASCEND_ENABLE_NZ": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
}
# Flags that a run relies on, and the key to use instead, where there is one.
_OURS = {
    "model": "model.path",
    "max_model_len": "rollout.max_context",
    "dtype": "trainer.precision",
    "tensor_parallel_size": "engine.tensor_parallel",
    "enable_expert_parallel": "engine.expert_parallel",
    "gpu_memory_utilization": "engine.memory_share",
    "data_parallel_size": "engine.replicas",
    "enable_sleep_mode": "cluster.placement",
    "nnodes": "cluster.placement",
    "node_rank": "cluster.placement",
    "seed": "run.seed, with engine.seed_requests",
    "host": "engine.urls",
    "port": "engine.urls",
    "api_key": None,
    "middleware": None,
    "uds": None,
    "pipeline_parallel_size": None,
    "worker_extension_cls": None,
    "generation_config": None,
    "logprobs_mode": None,
    "skip_tokenizer_init": None,
}
# vLLM's only switches without a --no- form.
_OFF_BY_DEFAULT = (
    "disable_log_stats",
    "aggregate_engine_logging",
    "data_parallel_multi_port_external_lb",
    "headless",
    "grpc",
)


@dataclass(frozen=True)
class Launch:
    """All but where the server runs."""

    command: list[str]
    variables: dict[str, str]
    device: DeviceKind
    yielding: frozenset[str]
    """The variables for which a value on the server's node wins."""
    needs_seed: bool
    """Requests bring none, so the server's own decides what it samples."""

    def with_model(self, folder: Path) -> "Launch":
        command = list(self.command)
        command[command.index("--model") + 1] = str(folder)
        return replace(self, command=command)

    def seeded(self) -> "Launch":
        """For one start. All of a server's nodes must draw the same tokens."""
        if not self.needs_seed:
            return self
        # Drawn, so that no other replica, restart or resumed run repeats its numbers. Timing
        # decides which request gets which, so a derived seed would reproduce nothing.
        command = [*self.command, "--seed", str(secrets.randbits(31))]
        return replace(self, command=command, needs_seed=False)

    def on_node(self, node: int, hosts: Sequence[str], port: int) -> "Launch":
        """Its part on one of `hosts`. The first serves requests, and meets the others at `port`."""
        if len(hosts) == 1:
            return self
        meeting = {"nnodes": len(hosts), "node_rank": node, "master_addr": hosts[0]}
        meeting |= {"master_port": port, "distributed_executor_backend": "mp"}
        python, _, _, *own = self.command
        program = ["vllm.entrypoints.cli.main", "serve", "--headless"] if node else [_SERVER]
        command = [python, "-m", *program, *own, *_arguments(meeting)]
        variables = self.variables | {"VLLM_HOST_IP": hosts[node]}
        return replace(self, command=command, variables=variables)


def plan_launch(
    config: EngineConfig,
    model: str,
    context: int,
    device: DeviceKind,
    bf16: bool,
    colocated: bool,
    of_family: Mapping[str, Any] | None = None,
) -> Launch:
    users = {name.lstrip("-").replace("-", "_"): value for name, value in config.flags.items()}
    for name in users.keys() & _OURS.keys():
        hint = f"Use {_OURS[name]}." if _OURS[name] else "A run cannot work with another value."
        raise InputError(f"engine.flags.{name}: AgentRL decides that one. {hint}")
    flags: dict[str, Any] = {
        "model": model,
        "max_model_len": context,
        "dtype": "bfloat16" if bf16 else "float32",
        "tensor_parallel_size": config.tensor_parallel,
        "generation_config": "vllm",  # not the checkpoint's
        "worker_extension_cls": "agentrl_sync.WeightSync",
        "enable_prefix_caching": True,
        "enable_prompt_tokens_details": True,  # for the count of cached tokens
        "disable_uvicorn_access_log": True,
        "enable_expert_parallel": config.expert_parallel or None,
        "gpu_memory_utilization": config.memory_share,
    }
    of_family = of_family or {}
    is_recurrent = "mamba_cache_mode" in of_family
    if device == "cpu":
        flags |= {"enforce_eager": True, "enable_chunked_prefill": is_recurrent}
        # The CPU's rotary kernel misreads the slices of heads that latent attention gives it.
        flags["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    else:
        flags["gpu_memory_utilization"] = memory_share(config, colocated)
        flags["enable_sleep_mode"] = colocated or None
    flags |= {**of_family, **users}
    if overrides := of_family.get("hf_overrides"):
        own = users.get("hf_overrides") or {}
        flags["hf_overrides"] = overrides | (json.loads(own) if isinstance(own, str) else own)
    # vLLM logs its flags, and the log is in the run folder.
    token = (
        {"HF_TOKEN": str(flags.pop("hf_token"))} if isinstance(flags.get("hf_token"), str) else {}
    )
    defaults = HCCL_DEFAULTS if device == "npu" else {}
    variables = _VARIABLES | _VARIABLES_BY_DEVICE[device] | token
    variables |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    variables |= {name: str(value) for name, value in config.variables.items()}
    if is_recurrent:
        _refuse_for_recurrent_layers(device, flags)
    elif device == "cpu" and flags["enable_chunked_prefill"]:
        raise InputError("engine.flags: on a CPU, a chunked prefill with a seed kills vLLM.")
    _refuse_what_breaks(device, flags, os.environ | variables)
    python = os.path.expanduser(config.python or "python")  # noqa: PTH111 (Path drops a ./)
    server = [python, "-m", _SERVER]
    return Launch(
        [*server, *_arguments(flags)],
        variables,
        device,
        yielding=frozenset(defaults.keys() - config.variables.keys()),
        needs_seed=not config.seeds_requests(device),
    )


def memory_share(config: EngineConfig, colocated: bool) -> float:
    return config.memory_share or (0.5 if colocated else 0.9)


def refuse_sleeping_experts(device: DeviceKind, colocated: bool, experts: int) -> None:
    if device == "npu" and colocated and experts:
        raise InputError(
            "vLLM-Ascend transposes a model's experts as it wakes, and then cannot load new ones. "
            "Give the engine devices of its own in cluster.placement."
        )


def _refuse_for_recurrent_layers(device: DeviceKind, flags: Mapping[str, Any]) -> None:
    if device != "cpu" and flags["dtype"] == "float32":
        raise InputError(
            "trainer.precision: vLLM has no fp32 kernels for this model's linear attention. "
            "Use bf16, or engine.kind=embedded."
        )
    if flags["enable_prefix_caching"] and flags.get("enable_chunked_prefill") is False:
        raise InputError(
            "engine.flags.enable_chunked_prefill: vLLM needs it to cache this model's prefixes. "
            "Leave it on, or set engine.flags.enable_prefix_caching=false too."
        )


def _refuse_what_breaks(
    device: DeviceKind, flags: Mapping[str, Any], variables: Mapping[str, str]
) -> None:
    for name in ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if flags.get("enable_sleep_mode") and "expandable_segments:True" in variables.get(name, ""):
            raise InputError(
                f"vLLM cannot sleep with expandable_segments:True in {name}. Set "
                f"engine.variables.{name}='' or give the engine devices of its own."
            )
    # A compilation_config may turn the graphs off too.
    captures_graphs = not (flags.get("enforce_eager") or flags.get("compilation_config"))
    if device == "npu" and captures_graphs and variables.get("TASK_QUEUE_ENABLE") == "2":
        raise InputError(
            "vLLM-Ascend cannot capture its graphs with TASK_QUEUE_ENABLE=2. Unset it, since the "
            "trainer has it by default, or set engine.variables.TASK_QUEUE_ENABLE=1."
        )
    additional = flags.get("additional_config") or {}
    asks_for_nz = isinstance(additional, dict) and additional.get("weight_nz_mode")
    if device == "npu" and (variables["VLLM_ASCEND_ENABLE_NZ"] != "0" or asks_for_nz):
        raise InputError(
            "Weights in the NZ format cannot be synced. Leave VLLM_ASCEND_ENABLE_NZ and "
            "weight_nz_mode at 0."
        )
    if isinstance(additional, dict) and additional.get("multistream_overlap_shared_expert"):
        raise InputError(
            "With multistream_overlap_shared_expert, vLLM-Ascend runs the shared expert in the "
            "middle of a sync, while it has no weights. Leave it off."
        )


def _arguments(flags: Mapping[str, Any]) -> list[str]:
    arguments = []
    for key, value in flags.items():
        name = key.replace("_", "-")
        if value is False and key in _OFF_BY_DEFAULT:
            continue
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            arguments += [f"--{name}", *map(str, value)]
        elif value is not None:
            arguments += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return arguments
