import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import MOE, SMOLLM, assert_relatively_close, load_decoder, load_oracle, write_model

from agentrl import InputError
from agentrl.config.training import ModelConfig
from agentrl.model.attention import Layout, Segment
from agentrl.model.hf.description import write_description
from agentrl.model.hf.export import export_weights
from agentrl.model.hf.files import open_model, window

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "qwen3": {"head_dim": 24, "rms_norm_eps": 0.1, "rope_theta": 777.0},
    "qwen3-tied-yarn": {"head_dim": 8, "tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3-biases-sharded": {"head_dim": 8, "attention_bias": True, "shard_size": "20KB"},
    "qwen2": {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "llama-llama3": {"rope_parameters": LLAMA3, "num_key_value_heads": 4},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
    "qwen3_moe": MOE | {"norm_topk_prob": True},
    "qwen3_moe-some-layers": MOE | {"mlp_only_layers": [0], "norm_topk_prob": False},
}


@torch.no_grad()
def logits_of(decoder, ids):
    layout = Layout.of([Segment(len(ids), np.arange(len(ids)))])
    return decoder.logits(decoder.hidden(ids, layout))


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers_before_and_after_export(name, tiny_model, tmp_path):
    folder = write_model(tmp_path / "in", tiny_model, name.split("-")[0], **MODELS[name])
    ids = np.random.default_rng(0).integers(400, size=200)
    expected = load_oracle(folder)(torch.from_numpy(ids)[None]).logits[0]
    decoder = load_decoder(folder, checkpointing=True)
    for length in (1, 16, 200):  # few rows take another path through the matmuls
        assert_relatively_close(logits_of(decoder, ids[:length]), expected[:length])

    (out := tmp_path / "out").mkdir()
    export_weights(decoder, out, torch.float32, file_bytes=50_000)
    write_description(open_model(ModelConfig(path=str(folder))), [0], out, torch.float32)
    assert torch.equal(load_oracle(out)(torch.from_numpy(ids)[None]).logits[0], expected)
    assert torch.equal(logits_of(load_decoder(out), ids), logits_of(decoder, ids))


def test_a_real_models_logits_equal_transformers():
    ids = np.random.default_rng(0).integers(49152, size=48)
    expected = load_oracle(SMOLLM)(torch.from_numpy(ids)[None]).logits[0]
    assert_relatively_close(logits_of(load_decoder(SMOLLM), ids), expected)


def test_the_real_qwen3_configs_are_accepted(real_data, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copyfile(real_data / "configs/Qwen3-4B.json", folder / "config.json")
    assert window(open_model(ModelConfig(path=str(folder))).config) == 40960
    shutil.copyfile(real_data / "configs/Qwen3-30B-A3B.json", folder / "config.json")
    assert open_model(ModelConfig(path=str(folder))).config.num_experts == 128


def test_experts_load_from_files_that_hold_them_fused(tiny_model, tmp_path):
    folder = write_model(tmp_path / "apart", tiny_model, "qwen3_moe", **MOE)
    fused, ids = shutil.copytree(folder, tmp_path / "fused"), np.arange(20)
    save_file(tensors := load_oracle(folder).state_dict(), fused / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors
    assert torch.equal(logits_of(load_decoder(fused), ids), logits_of(load_decoder(folder), ids))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"use_sliding_window": True, "sliding_window": 16}, "sliding_window"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": "t5"}, "t5 cannot be trained"),
        ({"model_type": "home-made"}, "does not know the model_type home-made"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"intermediate_size": 50}, "has shape"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(fields, named, tiny_model, tmp_path):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    with pytest.raises(InputError, match=named):
        load_decoder(config.parent)


def test_missing_extra_and_cut_weights_are_refused(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny_model / file.name)
    save_file(tensors | {"model.surplus": torch.zeros(1)}, file)
    with pytest.raises(InputError, match=r"model\.surplus"):
        load_decoder(file.parent)
    save_file({name: t for name, t in tensors.items() if name != "model.norm.weight"}, file)
    with pytest.raises(InputError, match=r"lacks 1 tensors, among them model\.norm\.weight"):
        load_decoder(file.parent)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load_decoder(file.parent)
