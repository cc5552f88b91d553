"""Made-up choices of experts, and transformers made to follow or to show its own."""

from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch


def made_up_routing(ids, experts_by_layer):
    """Two experts for each token and layer. As in an engine's cache, a prefix decides them."""
    draws = (np.random.default_rng(ids[: n + 1]) for n in range(len(ids)))
    return np.array([[rng.permutation(count)[:2] for count in experts_by_layer] for rng in draws])


def with_routing(turns, experts_by_layer):
    for turn in turns:
        routing = made_up_routing(turn.context_ids + turn.sampled_ids, experts_by_layer)
        turn.routing = routing[turn.new_inputs].astype(np.uint8)


@contextmanager
def routed(oracle, given=None):
    """Yields each router's own choices by layer, of the last pass."""
    own = {}

    def hook(layer, router, inputs, outputs):
        logits, _, own[layer] = outputs
        if given is None:
            return outputs
        chosen = torch.from_numpy(given[:, layer]).long()
        scale = getattr(router, "routed_scaling_factor", None)  # of those that take a sigmoid
        weights = (logits.sigmoid() if scale else logits.softmax(1)).gather(1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        return logits, weights * (scale or 1), chosen

    with ExitStack() as stack:
        for number, layer in enumerate(oracle.model.layers):
            if hasattr(layer.mlp, "experts"):
                stack.enter_context(layer.mlp.gate.register_forward_hook(partial(hook, number)))
        yield own


def assert_oracles_routing(oracle, prompt, completion):
    with torch.no_grad(), routed(oracle) as own:
        oracle(torch.tensor([[*prompt, *completion.ids[:-1]]]))
    assert own and completion.routing.dtype == np.uint8
    for layer, chosen in own.items():
        assert np.array_equal(np.sort(completion.routing[:, layer]), np.sort(chosen))
