"""Each family beyond TorchTitan's, against transformers. docs/models.md has the table."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES
from like_one_process import make_groups
from peft import PeftModel
from ranks import make_rank
from safetensors.torch import load_file
from support import assert_relatively_close, load_decoder, load_oracle, oracle_logprobs

from agentrl.config.loss import LossConfig
from agentrl.config.training import LoraConfig, ModelConfig
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.engines.protocol import Request, Sampling
from agentrl.episode import played_turns
from agentrl.model.devices.compute import ComputeThread
from agentrl.model.hf.description import write_description
from agentrl.model.hf.export import export_weights
from agentrl.model.hf.files import open_model, open_weights
from agentrl.trainer.stored_model import StoredModel

pytestmark = pytest.mark.parametrize("kind", FAMILIES)
IDS = np.random.default_rng(0).integers(400, size=200).tolist()


def assert_true_logprobs(found, oracle, context=IDS[:1], sampled=IDS[1:]):
    with torch.no_grad():
        assert found == pytest.approx(oracle_logprobs(oracle, context, sampled).tolist(), abs=1e-4)


def assert_the_checkpoint_exports_alike(rank, base, lora, folder):
    """It leaves the rank's own export in `folder`."""
    rank.save(folder / "state")
    stored = StoredModel(open_weights(ModelConfig(path=str(base))), lora, folder / "state")
    again = export_weights(stored, folder / "state", torch.float32)
    assert rank.export(folder, torch.float32) == again != {}


def test_logprobs_equal_transformers_and_the_export_is_the_model(kind, family_folder, tmp_path):
    folder = family_folder(kind)
    model = (rank := make_rank(folder, {}, None, moved=False)).model
    assert_true_logprobs(rank.logprobs_of(IDS), load_oracle(folder))

    assert_the_checkpoint_exports_alike(rank, folder, None, tmp_path)
    write_description(open_model(ModelConfig(path=str(folder))), [0], tmp_path, torch.float32)
    came, went = (load_file(each / "model.safetensors") for each in (folder, tmp_path))
    torch.testing.assert_close(went, came, rtol=0, atol=0)
    assert_true_logprobs(rank.logprobs_of(IDS), load_oracle(tmp_path))

    synced, manifest = dict(model.whole_tensors(torch.bfloat16)), model.manifest(torch.bfloat16)
    synced |= model.read_carried(manifest, model.device)
    assert [(n, t.shape, t.dtype) for n, t in synced.items()] == [
        (n, t.shape, t.dtype) for n, t in manifest.items()
    ]
    for name, tensor in synced.items():
        assert (tensor.dtype == torch.float32) == name.endswith(("correction_bias", "A_log"))


def test_gradients_equal_transformers_with_sharing_on_and_off(kind, family_folder):
    oracle, groups = load_oracle(folder := family_folder(kind)), make_groups()
    turns = played_turns(groups)
    total = sum(oracle_logprobs(oracle, t.context_ids, t.sampled_ids).sum() for t in turns)
    (-total / sum(len(turn.sampled_ids) for turn in turns)).backward()
    expected = {
        name.replace(".language_model", ""): weight.grad
        for name, weight in oracle.named_parameters()
        if weight.grad is not None
    }
    for share in (True, False):
        trainer = {"share_prefixes": share, "activation_checkpointing": share}
        rank = make_rank(folder, trainer, None, moved=False, sampling=Sampling())
        rank.trainer.optimizer.step = lambda lr: 0.0
        counted = rank.update(groups, 1.0).counters
        assert (counted.forward_tokens < counted.row_tokens) == share
        assert rank.model.weights().keys() == expected.keys()
        for name, weight in rank.model.weights().items():
            assert_relatively_close(weight.grad.to_dense(), expected[name], name)


def test_the_embedded_engine_samples_with_true_logprobs(kind, family_folder):
    oracle = load_oracle(folder := family_folder(kind))

    async def two_turns(seed, prompt):
        first = await engine.generate(Request(prompt, 12, seed, Sampling()))
        context = [*prompt, *first.ids[: 3 * seed], 7]  # from the middle of the reply, too
        second = await engine.generate(Request(context, 3, seed, Sampling()))
        assert_true_logprobs(first.logprobs, oracle, prompt, first.ids)
        assert_true_logprobs(second.logprobs, oracle, context, second.ids)

    async def together():
        prompts = [IDS[:50], IDS[:50], IDS[:20] + IDS[60:70], IDS[:1], IDS[:50]]
        await asyncio.gather(*(two_turns(*numbered) for numbered in enumerate(prompts)))

    with ComputeThread() as compute:
        engine = EmbeddedEngine(load_decoder(folder), str, compute, 256, 512)
        asyncio.run(together())


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_adapters_give_the_same_model_merged_and_in_peft(kind, family_folder, tmp_path):
    rank = make_rank(folder := family_folder(kind), {"lora": {"rank": 2}}, LossConfig(kl=0.1))
    rank.update(make_groups(), 1.0)
    found, base = rank.logprobs_of(IDS), load_oracle(folder)
    with rank.model.without_adapters():
        assert_true_logprobs(plain := rank.logprobs_of(IDS), base)
    assert np.abs(np.subtract(found, plain)).max() > 1e-3

    assert_the_checkpoint_exports_alike(rank, folder, LoraConfig(rank=2), tmp_path)
    write_description(open_model(ModelConfig(path=str(folder))), [0], tmp_path, torch.float32)
    assert_true_logprobs(found, load_oracle(tmp_path))
    rank.write_adapter(tmp_path, str(folder))
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    base = getattr(transformers, architecture).from_pretrained(folder, attn_implementation="eager")
    assert_true_logprobs(found, PeftModel.from_pretrained(base, tmp_path))


def test_bf16_stays_near_fp32(kind, family_folder):
    ranks = [
        make_rank(family_folder(kind), {"precision": precision}, LossConfig())
        for precision in ("fp32", "bf16")
    ]
    assert 0 < np.median(np.abs(np.subtract(*(rank.logprobs_of(IDS) for rank in ranks)))) < 0.05
    for part in ranks[1].model.module.modules():
        if hasattr(part, "e_score_correction_bias"):
            with torch.autocast("cpu"):
                assert part(torch.ones(1, 32))[1].dtype == torch.float32
    assert ranks[1].update(make_groups(), 1.0).counters.updates == 1
