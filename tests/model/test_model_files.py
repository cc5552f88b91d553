"""Models as they are published are read rightly, or refused."""

import json
import os
import shutil
import stat

import pytest
import torch
import transformers
from support import SMOLLM, load_decoder, write_model
from tokenizers import Tokenizer
from transformers import GenerationConfig

import agentrl
from agentrl import InputError
from agentrl.config.training import ModelConfig
from agentrl.model.hf.files import open_model, open_tokenizer, tokenizer_folder


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.fixture
def model(tiny_model, tmp_path, recipe):
    recipe["model"]["path"] = shutil.copytree(tiny_model, tmp_path / "start")
    return recipe["model"]["path"]


@pytest.mark.parametrize(
    ("given", "scale"),
    [({"attn_factor": 0.8782488562869419}, 1), ({"attention_factor": 1.5}, 1.5), ({}, 1.1386294)],
)
def test_yarn_has_one_scale_under_both_of_its_names(given, scale, model):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    edit(model / "config.json", rope_parameters=yarn | given | {"rope_theta": 1e6})
    rope = open_model(ModelConfig(path=str(model))).config.rope_parameters
    assert (rope["attention_factor"], 1.1386294 * rope["attn_factor"]) == pytest.approx(
        (scale, scale)
    )


@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_a_tokenizer_is_its_file_whatever_class_it_declares(declared, model):
    source = tokenizer_folder(ModelConfig(path=SMOLLM))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, model / name)
    edit(model / "tokenizer_config.json", tokenizer_class=declared)
    tokenizer, _ = open_tokenizer("model.path", model, ModelConfig(path="m"), None)
    text = "What is 2 + 2?\n\n  Straße 12345"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert ids == Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    assert tokenizer.backend_tokenizer.decode(ids) == text


def test_a_tokenizer_without_a_vocabulary_is_refused(model, recipe):
    (model / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="tokenizer"):
        agentrl.train(recipe)


@pytest.mark.parametrize("place", [".", "lora_adapter"])
def test_an_adapter_beside_the_weights_is_not_ignored(place, model, recipe):
    (model / place).mkdir(exist_ok=True)
    (model / place / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds a LoRA adapter"):
        agentrl.evaluate(recipe)


def test_an_export_stops_where_the_run_did_and_has_the_umasks_mode(model, recipe, tmp_path):
    end = json.loads((model / "config.json").read_text())["eos_token_id"]
    edit(model / "tokenizer_config.json", eos_token="<|system|>")
    for name in ("config.json", "generation_config.json"):
        edit(model / name, eos_token_id=end + 1)
    usual = os.umask(0o027)
    try:
        agentrl.train(recipe, trainer={"lora": {"rank": 2}}, run={"steps": 1})
    finally:
        os.umask(usual)
    assert GenerationConfig.from_pretrained(tmp_path / "run/model").eos_token_id == [end, end + 1]
    files = tmp_path.glob("run/*/*.safetensors")
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o640] * 2


def test_offline_a_pinned_revision_loads_from_a_partial_cache(tiny_model, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--tiny", "a" * 40
    snapshot = write_model(repository / "snapshots" / commit, tiny_model, shard_size="40KB")
    index = snapshot / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"part-'))
    for shard in snapshot.glob("model-*"):
        shard.rename(shard.with_name(shard.name.replace("model-", "part-")))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    recipe = {"model": {"path": "someone/tiny"}, "env": {"id": "math"}, "eval": {"tasks": 1}}
    recipe |= {"run": {"dir": tmp_path / "run"}, "rollout": {"max_turn_tokens": 2}}
    assert agentrl.evaluate(recipe, model={"revision": commit})["failed"] == 0
    with pytest.raises(InputError, match="did not provide it"):
        agentrl.evaluate(recipe)


def test_mistral_small_as_transformers_saves_it(tiny_model, tmp_path):
    """Its two configs disagree on tying, and its chat template is the processor's."""
    pytest.importorskip("transformers", "5.27")
    text = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
    text |= {"model_type": "mistral", "num_hidden_layers": 1, "num_attention_heads": 8}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = transformers.AutoConfig.for_model(
        "mistral3", text_config=text, vision_config=tower | {"num_attention_heads": 2}
    )
    config.tie_word_embeddings = False
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.config.tie_word_embeddings = True
    model.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_model / name, tmp_path)
    template = (tiny_model / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert open_model(ModelConfig(path=str(tmp_path))).tokenizer.chat_template == template
    assert torch.equal(load_decoder(tmp_path).weights()["lm_head.weight"], model.lm_head.weight)
