"""Recipe keys for the engine that samples."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from agentrl.config.cluster import DeviceKind
from agentrl.config.section import Options, Section, SmallCount, Text, Url

_FOR_STARTING = ("python", "replicas", "tensor_parallel", "expert_parallel", "memory_share")
_FOR_BOTH_KINDS = ("kind", "cache_tokens", "max_logprob_gap")
_THIS_HOST = ("127.0.0.1", "localhost", "::1", "0.0.0.0")


class EngineConfig(Section):
    kind: Literal["embedded", "vllm"] = "embedded"
    """`embedded` samples from the trainer's own model. `vllm` is vLLM or vLLM-Ascend."""
    cache_tokens: PositiveInt | None = None
    """For `embedded`: tokens in the KV cache. By default 1 GiB of them, or one context if more.
    On a CPU, decoding may copy as many again."""
    max_logprob_gap: PositiveFloat | None = None
    """A run stops past this mean gap to the trainer's log-probs: 0.01 in fp32, 0.2 in bf16."""
    python: Text | None = None
    """The Python that has vLLM. AgentRL starts and stops the servers with it."""
    urls: list[Url] = []
    """Servers that are running already, in place of `python`."""
    replicas: SmallCount | None = None
    """Servers to start. By default as many as the engine's devices hold."""
    tensor_parallel: SmallCount = 1
    """Devices for each server."""
    expert_parallel: bool = False
    """Divide a server's experts among its devices, instead of splitting each."""
    memory_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Of each device, for vLLM. By default 0.5 where the trainer shares it, and else 0.9."""
    flags: Options = {}
    """Other flags of `vllm serve`, as in `{max_num_seqs: 512, enforce_eager: true}`."""
    variables: Options = {}
    """Environment variables for the servers."""
    seed_requests: bool | None = None
    """Give each request a seed, so that a rerun draws the same numbers. By default true, but for
    the servers that AgentRL starts on NPUs, whose sampler then takes requests one by one."""
    max_requests: PositiveInt = 256
    """Requests under way at each server."""
    timeout: PositiveFloat = 1800
    """Seconds for a weight sync, and for a server that has requests to show progress."""
    start_timeout: PositiveFloat = 1800
    """Seconds for a server to start, or to come back."""
    sync: Literal["auto", "shared_memory", "broadcast", "files"] = "auto"
    """How weights reach vLLM. `auto` takes a handle to a shared device's memory, else a shared
    machine's memory, else a broadcast; but `files` with `sync_dir`, or `urls` on other hosts."""
    sync_dir: Text | None = None
    """For `files`: a folder that the trainer and the servers all see. By default the run folder."""
    bucket_mb: PositiveFloat = 512
    """Weights travel in buckets of this size. A larger tensor goes alone."""

    @property
    def has_remote_urls(self) -> bool:
        return any(urlsplit(url).hostname not in _THIS_HOST for url in self.urls)

    @property
    def syncs_by_files(self) -> bool:
        # A broadcast to another host opens ports without a key, so it has to be asked for.
        is_implied = self.sync_dir is not None or self.has_remote_urls
        return self.sync == "files" or (self.sync == "auto" and is_implied)

    @property
    def broadcasts_to_other_hosts(self) -> bool:
        return self.has_remote_urls and not self.syncs_by_files

    @property
    def default_correction(self) -> Literal["none", "cap"]:
        return "cap" if self.kind == "vllm" else "none"

    def gap_limit(self, bf16: bool) -> float:
        return self.max_logprob_gap or (0.2 if bf16 else 0.01)

    def seeds_requests(self, device: DeviceKind) -> bool:
        if self.seed_requests is None:
            # Servers that others started may all have vLLM's default seed.
            return device != "npu" or bool(self.urls)
        return self.seed_requests

    @model_validator(mode="before")
    @classmethod
    def _without_stored_default(cls, given: object) -> object:
        """Run folders spell out every key, and in older ones `sync` is `files` for any engine."""
        if isinstance(given, dict) and given.get("sync") == "files" and given.get("kind") != "vllm":
            return given | {"sync": "auto"}
        return given

    @model_validator(mode="after")
    def _every_key_counts(self) -> Self:
        changed = [key for key in type(self).model_fields if self.differs(key)]
        if self.kind == "embedded":
            if idle := [key for key in changed if key not in _FOR_BOTH_KINDS]:
                raise ValueError(f"{idle[0]} needs kind: vllm (engine=null clears the section)")
            return self
        if "cache_tokens" in changed:
            raise ValueError("cache_tokens is for the embedded engine; vLLM takes memory_share")
        starting = [key for key in changed if key in (*_FOR_STARTING, "flags", "variables")]
        if self.urls and starting:
            raise ValueError(f"{starting[0]} is for servers that AgentRL starts, not for urls")
        if not self.urls and self.python is None:
            raise ValueError("kind: vllm needs python (one that has vLLM) or urls")
        if self.sync_dir is not None and not self.syncs_by_files:
            raise ValueError("sync_dir needs sync: files")
        return self
