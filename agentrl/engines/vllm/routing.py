"""The experts that vLLM chose, as `--enable-return-routed-experts` gives them."""

import base64
import io
from collections.abc import Sequence

import numpy as np

from agentrl.episode import Choices
from agentrl.model.families import Family


def routing_flags(family: Family, replays: bool) -> dict[str, bool]:
    return {"enable_return_routed_experts": True} if replays and family.vllm_returns_routing else {}


def decoded(text: str | None, inputs: int) -> Choices | None:
    """Of a request's prompt, cached or not, and of all but the last token that it sampled."""
    if text is None:
        return None
    routing: Choices = np.lib.format.read_array(io.BytesIO(base64.b64decode(text)))
    if routing.ndim != 3 or routing.dtype.kind not in "iu" or len(routing) < inputs:
        raise ValueError(f"{routing.dtype} of shape {routing.shape} for {inputs} tokens")
    # Kernels that route by themselves, as a CPU's do, leave the whole record at 0.
    return routing[:inputs] if routing.any() else None


def joined(stretches: Sequence[Choices | None], inputs: int) -> Choices | None:
    """Of a reply that was interrupted. Each input counts as the first request computed it, since
    that is the one that sampled from it."""
    parts, known = [], 0
    for routing in stretches:
        if routing is None:
            return None
        parts.append(routing[known:])
        known = len(routing)
    return np.concatenate(parts)[:inputs] if parts else None
