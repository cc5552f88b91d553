"""What is refused, and that it is refused from config.json alone."""

import json
import shutil

import pytest
from families import write_family
from support import install, load_decoder, load_oracle, real_template
from transformers import AutoConfig
from typer.testing import CliRunner

import agentrl
from agentrl.cli import app
from agentrl.config.training import LoraConfig, ModelConfig
from agentrl.model.families.check import open_checked_family
from agentrl.model.families.general import TransformersFamily
from agentrl.model.hf.files import open_family, window
from agentrl.preflight.dry_run import dry_run
from benchmarks.model_shapes import config_of


def refusal(folder, *overrides):
    """The folder holds no weights, so loading any would be another error."""
    arguments = ["train", "wordle/tiny", f"model.path={folder}", f"run.dir={folder / 'run'}"]
    result = CliRunner().invoke(app, [*arguments, *overrides], standalone_mode=False)
    assert isinstance(result.exception, agentrl.InputError), result.exception
    return str(result.exception)


def config_alone(folder, kind, **fields):
    AutoConfig.for_model(kind, **fields).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        ("gpt_oss", {"num_hidden_layers": 2, "num_local_experts": 4}, "attention sinks"),
        ("gemma2", {"num_hidden_layers": 2}, "capped attention scores"),
        ("qwen3_next", {}, "layers of the type linear_attention"),
        ("llama4_text", {}, "layers of the type chunked_attention"),
        ("mamba", {}, "cannot be trained"),
        ("gpt2", {"n_layer": 1}, "model.layers"),
        ("qwen2_5_vl", {}, "no causal language model"),
        ("gemma3_text", {"num_hidden_layers": 2, "use_bidirectional_attention": True}, "masks"),
    ],
)
def test_an_unsupported_model_is_refused_with_the_reason(kind, fields, reason, tmp_path):
    assert reason in refusal(config_alone(tmp_path, kind, **fields))


@pytest.mark.parametrize("degrees", ["{tensor: 2}", "{fsdp: 2, expert: 2}"])
@pytest.mark.parametrize("kind", ["qwen3_5_moe", "glm4_moe"])
def test_a_degree_that_the_family_lacks_is_refused(kind, degrees, tmp_path):
    name = "tensor" if "tensor" in degrees else "expert"
    said = refusal(config_alone(tmp_path, kind), f"trainer.parallel={degrees}")
    assert f"{kind} has no {name} parallelism" in said


class Trusting(TransformersFamily):
    """It takes Qwen3.5's recurrent layers as they are, and they run across packed rows."""

    layer_types = ("full_attention", "linear_attention")

    @property
    def cache(self):
        return super().cache._replace(attention_layers=[1])


class Untied(TransformersFamily):
    is_tied = False


def test_a_plugin_that_lets_rows_reach_each_other_is_refused(family_folder, tmp_path, monkeypatch):
    install(tmp_path, {"qwen3_5": f"{__name__}:Trusting"}, "agentrl.families")
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copy(family_folder("qwen3_5") / "config.json", tmp_path)
    assert "packed rows reach each other" in refusal(tmp_path)


def test_a_plugin_replaces_the_family_of_its_model_type(recipe, tmp_path, monkeypatch):
    """Here TorchTitan's Qwen3 gives way to transformers' own."""
    native = agentrl.train(recipe, run={"dir": tmp_path / "native"})
    install(tmp_path, {"qwen3": f"{__name__}:Untied"}, "agentrl.families")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(open_family(ModelConfig(**recipe["model"]))) is Untied
    general = agentrl.train(recipe)
    expected = load_oracle(native["model"]).state_dict()
    for name, weight in load_oracle(general["model"]).state_dict().items():
        assert (weight - expected[name]).abs().mean() < 1e-5, name


def test_a_released_config_passes_at_its_full_depth(tmp_path):
    config_of("Qwen3.5-2B").save_pretrained(tmp_path)
    assert len(open_checked_family(ModelConfig(path=str(tmp_path))).cache.recurrent_layers) == 18


def test_longrope_ends_where_its_frequencies_would_change(family_folder):
    folder = family_folder("phi3")
    assert json.loads((folder / "config.json").read_text())["max_position_embeddings"] == 1024
    assert window(open_family(ModelConfig(path=str(folder))).source) == 256


def test_a_dry_run_checks_the_family_and_the_templates_calls(
    recipe, family_folder, tmp_path, capsys
):
    recipe["model"]["path"], recipe["agent"] = str(family_folder("mistral")), {"id": "tool_calling"}
    dry_run(recipe, {"model.chat_template": str(real_template("qwen3"))})
    assert "mistral: packed and shared rows" in capsys.readouterr().out
    (odd := tmp_path / "odd.jinja").write_text(
        "{{ tools }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }}<|end|>{% endfor %}"
    )
    with pytest.raises(agentrl.InputError, match="another form"):
        dry_run(recipe, {"model.chat_template": str(odd)})
    with pytest.raises(agentrl.InputError, match="ignores tools"):
        dry_run(recipe, {})
    with pytest.raises(agentrl.InputError, match="ignores tools"):
        agentrl.train(recipe)
    assert not list(tmp_path.rglob("*.parquet"))  # no episode was played


def test_lora_leaves_out_no_projection_and_no_target_in_silence(tiny_model, tmp_path):
    folder = write_family(tmp_path, "starcoder2", tiny_model)
    names = load_decoder(folder, lora=LoraConfig(rank=1)).weights()
    adapted = {name.split(".")[-3] for name in names if ".lora_" in name}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj", "c_fc", "c_proj"}
    with pytest.raises(agentrl.InputError, match="no gate_proj to adapt"):
        load_decoder(folder, lora=LoraConfig(rank=1, targets=["up_proj", "gate_proj"]))
