import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from support import (
    MOE,
    assert_relatively_close,
    load_oracle,
    read_metrics,
    same_weights,
    write_model,
)

import agentrl
from agentrl import InputError
from agentrl.run.exporting import export_checkpoint

IDS = torch.arange(1, 40)[None]


@pytest.mark.parametrize(
    ("kind", "fields", "lora"),
    [
        ("qwen2", {"tie_word_embeddings": True}, {"rank": 4, "alpha": 12}),
        ("qwen3", {"head_dim": 8}, {"rank": 2, "targets": ["k_proj", "v_proj", "down_proj"]}),
        ("qwen3_moe", MOE, {"rank": 2}),
    ],
)
def test_peft_reads_the_adapter_and_agrees_with_the_merged_model(
    recipe, tiny_model, tmp_path, kind, fields, lora
):
    recipe["model"]["path"] = base = write_model(tmp_path / "base", tiny_model, kind, **fields)
    agentrl.train(recipe, trainer={"lora": lora, "lr": 1e-2}, loss={"kl": 0.1})
    first, second = read_metrics(tmp_path / "run")
    assert first["kl"] == 0 < second["kl"] and second["logprob_gap"] < 1e-4
    merged = load_oracle(tmp_path / "run/model")(IDS).logits
    assert (merged - load_oracle(base)(IDS).logits).abs().max() > 1e-2
    again = export_checkpoint(tmp_path / "run", None, adapter=True)
    for adapter in (tmp_path / "run/adapter", again):
        adapted = PeftModel.from_pretrained(load_oracle(base), adapter)
        assert_relatively_close(adapted(IDS).logits, merged)
    in_each_layer = {"qwen2": 7, "qwen3": 3}.get(kind, 4)
    assert len(adapted.peft_config["default"].target_modules) == 2 * in_each_layer


def test_a_lora_run_resumes_from_small_checkpoints_on_the_same_base(recipe, tiny_model, tmp_path):
    recipe["model"]["path"] = base = shutil.copytree(tiny_model, tmp_path / "base")
    recipe["trainer"]["lora"] = {"rank": 1}
    agentrl.train(recipe, run={"dir": tmp_path / "whole"})
    agentrl.train(recipe, run={"steps": 1})
    agentrl.train(recipe)
    assert same_weights(tmp_path / "run", tmp_path / "whole")
    saved = sum(file.stat().st_size for file in (tmp_path / "run/checkpoints/000002").iterdir())
    assert saved < (base / "model.safetensors").stat().st_size
    shutil.copy(tmp_path / "run/model/model.safetensors", base)
    with pytest.raises(InputError, match=r"model\.path: .* changed"):
        agentrl.train(recipe, run={"steps": 3})


def test_export_writes_the_last_checkpoint_and_overwrites_nothing(recipe, tmp_path):
    agentrl.train(recipe)
    trained = load_file(tmp_path / "run/model/model.safetensors")
    folder = export_checkpoint(tmp_path / "run", tmp_path / "out", dtype="bf16")
    exported = load_file(folder / "model.safetensors")
    assert all(torch.equal(exported[name], weight.bfloat16()) for name, weight in trained.items())
    for arguments, said in [
        ((tmp_path / "run", folder), "exists already"),
        ((tmp_path / "run", None, True), r"needs a run with trainer\.lora"),
        ((tmp_path, None), "not a run folder"),
    ]:
        with pytest.raises(InputError, match=said):
            export_checkpoint(*arguments)


def test_offloading_in_one_process_changes_nothing(recipe, tmp_path):
    recipe |= {"loss": {"kl": 0.1}, "eval": {"tasks": 0}}
    agentrl.train(recipe, run={"dir": tmp_path / "plain"})
    offload = dict.fromkeys(("parameters", "optimizer", "reference"), True)
    agentrl.train(recipe, trainer={"offload": offload})
    for plain, offloaded in zip(
        *(read_metrics(tmp_path / n) for n in ("plain", "run")), strict=True
    ):
        for name in ("reward", "grad_norm", "kl"):
            assert offloaded[name] == pytest.approx(plain[name], rel=1e-3)
