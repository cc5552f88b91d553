"""No family is trusted by name: packed and shared rows must give what each gives when run plainly.

The check runs on a narrow random copy of the model with all of its layers, so it needs no weights.
"""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import logging

from agentrl.config.training import ModelConfig, ParallelConfig
from agentrl.errors import InputError, describe
from agentrl.model.attention import Layout, Segment
from agentrl.model.building import Build, skeleton
from agentrl.model.decoder import Decoder
from agentrl.model.families import Family
from agentrl.model.hf.files import ModelFiles, open_family
from agentrl.model.hf.hub import ONE_FILE
from agentrl.model.hf.weights import HEAD, save_tensors
from agentrl.model.mixing import Cache

_AT_MOST = {
    "vocab_size": 64,
    "intermediate_size": 16,
    "moe_intermediate_size": 4,
    "shared_expert_intermediate_size": 16,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "sliding_window": 5,
}
_TOLERANCE = 1e-3
# A row, a branch of it, a branch of that, and another row.
_SEGMENTS = [
    Segment(12, np.r_[:12]),
    Segment(6, np.r_[:7, 12:18]),
    Segment(4, np.r_[:7, 12:14, 18:22]),
    Segment(8, np.r_[22:30]),
]
_passed: set[tuple[type, str]] = set()


def open_checked_family(model: ModelConfig, degrees: ParallelConfig | None = None) -> Family:
    """Before any weights are downloaded. A model that is only sampled from has no `degrees`."""
    family = open_family(model)
    family.check_degrees(degrees or ParallelConfig())
    _check(family)
    return family


def _check(family: Family) -> None:
    if (key := (type(family), family.source.to_json_string())) in _passed:
        return
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its advice on kernels is for the plain pass, not for the run
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            fault = _fault(type(family)(_narrowed(family)))
    except InputError:
        raise
    except NotImplementedError as error:
        fault = f"{error}."
    except Exception as error:
        fault = f"a small copy of it does not run on packed rows. {describe(error)}"
    finally:
        logging.set_verbosity(verbosity)
    if fault:
        family.refuse(fault)
    _passed.add(key)


def _narrowed(family: Family) -> Any:
    config, (queries, keys, _) = copy.deepcopy(family.config), family.heads
    limits = dict(_AT_MOST, num_attention_heads=2, num_key_value_heads=1 + (keys == queries))
    limits["hidden_size"] = 2 * (config.hidden_size // queries)
    for name, limit in limits.items():
        if isinstance(size := getattr(config, name, None), int) and size > limit:
            setattr(config, name, limit)
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    return config


def _fault(family: Family) -> str | None:
    skeleton(family, Build(2))  # what it refuses outright has the better message
    plain, tokens = _random_model(family), np.arange(30) * 7 % family.config.vocab_size
    with TemporaryDirectory() as name:
        state = plain.state_dict()
        tensors = {n: t.clone() for n, t in state.items() if n != HEAD or not family.is_tied}
        save_tensors(tensors, Path(name, ONE_FILE))
        model = Decoder(ModelFiles(Path(name), family, None, frozenset()), Build(len(tokens)))
    attended = []

    def store(layer: int, k_TNH: Tensor, v_TNH: Tensor) -> tuple[Tensor, Tensor]:
        attended.append((layer, tuple(k_TNH.shape[1:])))
        return k_TNH, v_TNH

    packed = model.logits(model.hidden(tokens, Layout.of(_SEGMENTS), Cache(store)))
    expected = [(layer, family.heads[1:]) for layer in family.cache.attention_layers]
    if missing := {layer for layer, _ in expected} - {layer for layer, _ in attended}:
        return f"its layer {min(missing)} does not mix tokens through the attention interface."
    if attended != expected:
        return "its layers do not each attend once, with the heads that config.json gives."
    for number, (queries, path) in enumerate(_SEGMENTS):
        alone = plain(torch.from_numpy(tokens[path])[None], use_cache=False).logits[0, -queries:]
        error = float((packed[path[-queries:]] - alone).abs().max() / alone.std())
        if not error <= _TOLERANCE:
            cause = "it mixes tokens outside attention, so that packed rows reach each other"
            if number == 0:
                cause = "it masks its attention or scales its logits in a way of its own"
            return f"{cause}. The logits differ from a plain pass by {error:.0e} of their spread."
    return None


def _random_model(family: Family) -> Any:
    plain = family.plain_model()
    for weight in plain.parameters():
        if weight.ndim == 1:
            weight.add_(0.1 * torch.randn_like(weight))
        else:  # a stack's experts are alike, so that rounding cannot change the result by routing
            weight.copy_(torch.randn(weight.shape[-2:]) * weight.shape[-1] ** -0.5)
    return plain.eval()
