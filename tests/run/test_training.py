"""Whole runs through the public API."""

import asyncio
import json
import math
import shutil
from collections import Counter

import pytest
from support import (
    PLUGINS,
    exported_weights,
    load_oracle,
    oracle_logprobs,
    read_metrics,
    same_weights,
    write_lines,
    write_model,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

import agentrl
from agentrl import InputError, RunError
from agentrl.config.playing import TasksConfig
from agentrl.env.tasks.files import read_tasks
from agentrl.env.tasks.source import TaskStream


def assert_true_logprobs(model, episodes):
    oracle = load_oracle(model)
    for turn in (turn for episode in episodes for turn in episode.turns):
        expected = oracle_logprobs(oracle, turn.context_ids, turn.sampled_ids)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_run_leaves_its_record(recipe, tiny_model, tmp_path, capsys):
    summary = agentrl.train(recipe, **{"env.options.api_key": "sk-hidden"})
    run, printed = tmp_path / "run", capsys.readouterr().out
    assert summary == json.loads((run / "summary.json").read_text())
    assert all(word in printed for word in ("step 2/2", "before", "after", "model |"))
    assert "\x1b" not in printed

    episodes, metrics = agentrl.read_episodes(run), read_metrics(run)
    counts = Counter((episode.step, episode.split) for episode in episodes)
    assert list(counts.items()) == [
        ((0, "eval"), 4),
        ((1, "train"), 8),
        ((2, "train"), 8),
        ((2, "eval"), 4),
    ]
    assert [{t.policy_version for t in ep.turns} for ep in episodes[::4]] == [
        {v} for v in (0, 0, 0, 1, 1, 2)
    ]
    assert_true_logprobs(tiny_model, episodes[:12])
    assert_true_logprobs(run / "model", episodes[-4:])
    assert summary["after"]["reward"] == pytest.approx(sum(ep.reward for ep in episodes[-4:]) / 4)
    assert [ep.seed for ep in episodes[:4]] == [ep.seed for ep in episodes[-4:]]

    group = [episode for episode in episodes[4:12] if episode.group == 0]
    rewards = [[turn.reward for turn in episode.turns] for episode in group]
    assert [[t.advantage for t in ep.turns] for ep in group] == agentrl.advantages.estimate(
        "grpo", rewards
    )
    assert [line["step"] for line in metrics] == [1, 2]
    assert metrics[0]["reward"] == pytest.approx(sum(ep.reward for ep in episodes[4:12]) / 8)
    plotted = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("grad_norm")
    assert [point.value for point in plotted] == pytest.approx([m["grad_norm"] for m in metrics])
    assert "sk-hidden" not in (run / "recipe.yaml").read_text() + repr(episodes)
    assert AutoTokenizer.from_pretrained(run / "model").chat_template


@pytest.mark.parametrize("agent", ["chat", f"{PLUGINS}:Forgetful"])
def test_counters_show_that_no_token_is_prefilled_or_trained_twice(agent, recipe, tmp_path):
    agentrl.train(recipe, agent={"id": agent}, loss={"entropy": 0.01})
    metrics = read_metrics(tmp_path / "run")[1]
    episodes = agentrl.read_episodes(tmp_path / "run/episodes/000002-train.parquet")
    turns = [turn for episode in episodes for turn in episode.turns]

    def prefixes(spans):
        return {tuple(ids[:n]) for ids, first in spans for n in range(first, len(ids) + 1)}

    inputs = [(turn.context_ids + turn.sampled_ids[:-1], turn.context_length) for turn in turns]
    computed = prefixes((ids, 1) for ids, _ in inputs)
    decoded = prefixes((ids, length + 1) for ids, length in inputs)
    assert metrics["trainer/forward_tokens"] == len(computed) < metrics["trainer/row_tokens"]
    assert metrics["engine/prefilled_tokens"] == len(computed - decoded)
    assert metrics["trainer/head_positions"] == len(prefixes(inputs))
    sampled = sum(len(turn.sampled_ids) for turn in turns)
    assert metrics["trainer/trained_tokens"] == metrics["engine/sampled_tokens"] == sampled
    assert metrics["logprob_gap_max"] < 1e-4


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
@pytest.mark.parametrize("filters", [{}, {"top_k": 20, "top_p": 0.8}])
def test_the_gap_is_small_and_the_first_ratio_is_1(recipe, tmp_path, temperature, filters):
    agentrl.train(recipe, rollout={"temperature": temperature, **filters}, eval={"tasks": 0})
    for line in read_metrics(tmp_path / "run"):
        assert line["logprob_gap_max"] < 1e-4 and line["ratio"] == 1 and line["grad_norm"] > 0


def test_ids_beyond_the_tokenizer_are_played_and_trained(recipe, tiny_model, tmp_path):
    wide = write_model(tmp_path / "wide", tiny_model, head_dim=8, vocab_size=800)
    (wide / "generation_config.json").write_text('{"top_k": 1, "repetition_penalty": 9.0}')
    agentrl.train(recipe, model={"path": wide}, run={"steps": 1})
    episodes = agentrl.read_episodes(tmp_path / "run")[4:12]
    assert max(episodes[0].turns[1].context_ids) >= len(AutoTokenizer.from_pretrained(wide))
    assert not any(episode.failed for episode in episodes)
    assert len({tuple(episode.turns[0].sampled_ids) for episode in episodes}) == 8
    assert read_metrics(tmp_path / "run")[0]["logprob_gap_max"] < 1e-4


def test_a_run_repeats_bit_for_bit_with_an_async_environment_and_in_a_notebook(recipe, tmp_path):
    recipe["env"]["id"] = f"{PLUGINS}:AsyncVowels"

    async def notebook_cell():
        agentrl.train(recipe, run={"dir": tmp_path / "again"})

    agentrl.train(recipe)
    asyncio.run(notebook_cell())
    assert agentrl.read_episodes(tmp_path / "run") == agentrl.read_episodes(tmp_path / "again")
    assert same_weights(tmp_path / "run", tmp_path / "again")


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"run.seed": 1}),
        ({}, {"agent.options.system_prompt": "Hello."}),
        ({}, {"rollout.temperature": 0.7}),
        ({}, {"rollout.top_k": 5}),
        ({}, {"rollout.top_p": 0.5}),
        ({}, {"rollout.min_p": 0.5}),
        ({}, {"rollout.stop": list("aeiou")}),
        ({}, {"rollout.max_context": 30}),
        ({}, {"advantage.estimator": "per_step"}),
        ({}, {"advantage.normalize": False}),
        ({"advantage.estimator": "per_step"}, {"advantage.gamma": 0.5}),
        ({}, {"loss.kl": 1.0}),
        ({}, {"trainer.warmup": 1.0}),
        ({}, {"trainer.final_lr_ratio": 0.1}),
        ({}, {"trainer.max_grad_norm": None}),
        ({}, {"trainer.precision": "bf16"}),
    ],
)
def test_an_option_changes_what_is_learned(base, change, recipe, tmp_path):
    agentrl.train(recipe, **base)
    agentrl.train(recipe, **base, **change, **{"run.dir": tmp_path / "changed"})
    assert not same_weights(tmp_path / "run", tmp_path / "changed")


def test_layout_options_change_the_counters_and_not_the_gradient(recipe, tmp_path):
    recipe["rollout"]["max_context"] = 64
    agentrl.train(recipe)
    layout = {"share_prefixes": False, "micro_batch_tokens": 64, "activation_checkpointing": True}
    agentrl.train(recipe, trainer=layout, engine={"cache_tokens": 64}, run={"dir": tmp_path / "b"})
    usual, tight = read_metrics(tmp_path / "run")[0], read_metrics(tmp_path / "b")[0]
    assert tight["grad_norm"] == pytest.approx(usual["grad_norm"], rel=1e-4)
    for counter in ("trainer/forward_tokens", "trainer/micro_batches", "engine/evicted_tokens"):
        assert tight[counter] > usual[counter]


def test_another_chat_template_and_its_options_are_used_and_exported(recipe, tiny_model, tmp_path):
    text = "{{ greeting }}" + (tiny_model / "chat_template.jinja").read_text()
    (file := tmp_path / "chat.jinja").write_text(text)
    agentrl.train(recipe, model={"chat_template": file, "template_options": {"greeting": "Ahoy"}})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    context = agentrl.read_episodes(tmp_path / "run")[0].turns[0].context_ids
    assert tokenizer.decode(context).startswith("Ahoy<|user|>") and tokenizer.chat_template == text


def test_epochs_visit_each_task_once_each_in_a_new_order(recipe, tmp_path):
    rows = [
        {"answer": "007"},
        {"answer": 7},
        {"answer": ["a"]},
        {"a": {"b": None}},
        {"x": "\u2028"},
    ]
    recipe["tasks"] = {"train": write_lines(tmp_path / "tasks.jsonl", rows)}
    assert agentrl.train(recipe, run={"steps": None, "epochs": 3})["steps"] == 8
    episodes = agentrl.read_episodes(tmp_path / "run")
    order = [rows.index(ep.task) for ep in episodes if ep.split == "train" and ep.index == 0]
    epochs = [tuple(order[start : start + 5]) for start in range(0, len(order), 5)]
    assert [sorted(epoch) for epoch in epochs] == [[0, 1, 2, 3, 4]] * 3 and len(set(epochs)) > 1


@pytest.mark.parametrize(
    ("text", "message"), [("\n", "is empty"), ("{}\n\n{oops}\n", "line 3"), ("[1]", "line 1")]
)
def test_a_bad_task_file_is_named_by_line(text, message, recipe, tmp_path):
    (file := tmp_path / "tasks.jsonl").write_text(text)
    with pytest.raises(InputError, match=rf"tasks\.jsonl,? {message}"):
        agentrl.train(recipe, tasks={"train": file})


def test_a_step_without_signal_skips_its_rows_and_still_measures_the_gap(
    recipe, tiny_model, tmp_path, capsys
):
    agentrl.train(recipe, env={"options": {"scale": 0}})
    for line in read_metrics(tmp_path / "run"):
        assert (line["trainer/skipped_rows"], line["trainer/forward_tokens"]) == (8, 0)
        assert line["grad_norm"] == 0 and line["logprob_gap"] < 1e-4
    assert same_weights(tmp_path / "run", tiny_model.parent)
    assert "The model is unchanged" in capsys.readouterr().out


def test_a_run_finishes_even_if_its_last_task_fails(recipe, tmp_path):
    rows = [{"win": True}, {"win": True}]
    last = (
        TaskStream(
            read_tasks(
                TasksConfig(train=write_lines(tmp_path / "n.jsonl", [{"n": 0}, {"n": 1}])), "train"
            ),
            seed=0,
            epochs=1,
        )
        .take(2)[1]
        .row["n"]
    )
    rows[last] = {"fail": True}
    recipe["env"]["id"] = f"{PLUGINS}:AsTold"
    recipe["tasks"] = {"train": write_lines(tmp_path / "tasks.jsonl", rows)}
    agentrl.train(recipe, rollout={"tasks_per_step": 1}, run={"steps": None, "epochs": 1})
    metrics = read_metrics(tmp_path / "run")
    assert [(line["reward"], line["failed"]) for line in metrics] == [(1, 0), (None, 4)]


def test_a_run_whose_later_tasks_all_fail_does_not_finish(recipe, tmp_path):
    config = TasksConfig(train=write_lines(tmp_path / "t.jsonl", [{"n": n} for n in range(4)]))
    first = TaskStream(read_tasks(config, "train"), seed=0, epochs=1).take(1)[0].row["n"]
    rows = [{"n": n, "win": True, "fail": n != first} for n in range(4)]
    recipe |= {
        "env": {"id": f"{PLUGINS}:AsTold"},
        "tasks": {"train": write_lines(tmp_path / "t.jsonl", rows)},
    }
    with pytest.raises(RunError, match="12 env_error"):
        agentrl.train(recipe, rollout={"tasks_per_step": 1}, run={"steps": None, "epochs": 1})


def test_flat_groups_are_replaced_and_still_stored(recipe, tmp_path):
    recipe["env"]["id"] = f"{PLUGINS}:SometimesFlat"
    agentrl.train(
        recipe, advantage={"drop_flat_groups": True}, rollout={"max_refills": 20}, run={"steps": 4}
    )
    metrics = read_metrics(tmp_path / "run")
    assert {(line["groups"], line["groups_with_signal"]) for line in metrics} == {(2, 2)}
    stored = [ep for ep in agentrl.read_episodes(tmp_path / "run") if ep.split == "train"]
    assert len(stored) == sum(line["episodes"] for line in metrics) > 4 * 8


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"options": {"scale": 0}}, "after 32 episodes:\n  32 dropped"),
        ({"id": f"{PLUGINS}:Broken"}, "4 env_error: .*the simulator is down"),
        ({"id": f"{PLUGINS}:Broken", "options": {"splits": ["train"]}}, "32 env_error"),
    ],
)
def test_a_run_with_nothing_to_train_on_stops_and_counts_the_causes(env, message, recipe):
    with pytest.raises(RunError, match=message):
        agentrl.train(recipe, env=env, advantage={"drop_flat_groups": True})


@pytest.mark.filterwarnings("ignore:overflow")
def test_repeated_nonfinite_gradients_stop_the_run_and_publish_nothing(recipe, tmp_path):
    huge = {"env.options.scale": 1e60, "advantage.normalize": False, "run.steps": 10}
    with pytest.raises(RunError, match="not finite in 3 steps"):
        agentrl.train(recipe, **huge)
    metrics, episodes = read_metrics(tmp_path / "run"), agentrl.read_episodes(tmp_path / "run")
    assert [(m["grad_norm"], m["trainer/nonfinite_updates"]) for m in metrics] == [(None, 1)] * 3
    assert {turn.policy_version for episode in episodes for turn in episode.turns} == {0}
    advice = {"trainer": {"lr": 1e-4, "precision": "fp32"}, "env": {"options": {"scale": 1}}}
    advice["run"] = {"steps": 4, "accept": ["env.options.scale"]}
    assert agentrl.train(recipe, **huge | advice)["steps"] == 4


def test_evaluation_keeps_failures_in_its_denominator(recipe, tmp_path):
    rows = (
        [{"win": True, "metrics": {"hints": 3}}] * 4 + [{"win": False}] * 4 + [{"fail": True}] * 2
    )
    result = agentrl.evaluate(
        recipe,
        env={"id": f"{PLUGINS}:AsTold"},
        tasks={"eval": write_lines(tmp_path / "eval.jsonl", rows)},
        eval={"tasks": None, "temperature": 0},
    )
    assert (result["episodes"], result["success"], result["failed"]) == (10, 0.4, 2)
    assert (result["endings"], result["metrics"]) == (
        {"terminated": 8, "env_error": 2},
        {"hints": 3},
    )
    episodes = agentrl.read_episodes(tmp_path / "run/evals/1")
    assert len({episode.turns[0].reply for episode in episodes[:8]}) == 1
    assert "told to fail" in episodes[9].error


def test_evaluating_the_exported_model_repeats_the_runs_own_evaluation(recipe, tmp_path):
    summary = agentrl.train(recipe)
    assert agentrl.evaluate(recipe, model={"path": summary["model"]}) == summary["after"]
    assert agentrl.evaluate(recipe) == summary["before"]


def test_sft_on_chats_trains_the_replies_as_transformers_scores_them(recipe, tiny_model, tmp_path):
    def chat(*texts):
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    chats = write_lines(
        tmp_path / "chats.jsonl", [chat("Hi", "Hello", "Who?", "Me"), chat("A", "B")]
    )
    del recipe["env"]
    sft = {"chats": chats, "batch_size": 2}
    summary = agentrl.sft(recipe, sft=sft, run={"steps": None, "epochs": 40}, trainer={"lr": 5e-3})
    assert (summary["steps"], summary["before"]) == (40, None)

    oracle, tokenizer = load_oracle(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    prompts = {
        "Hello": "<|user|>Hi<|end|><|assistant|>",
        "Me": "<|user|>Hi<|end|><|assistant|>Hello<|end|><|user|>Who?<|end|><|assistant|>",
        "B": "<|user|>A<|end|><|assistant|>",
    }
    pairs = [(tokenizer.encode(p), tokenizer.encode(f"{r}<|end|>")) for r, p in prompts.items()]
    logprobs = [value for pair in pairs for value in oracle_logprobs(oracle, *pair).tolist()]
    metrics = read_metrics(tmp_path / "run")
    assert metrics[0]["loss"] == pytest.approx(-math.fsum(logprobs) / len(logprobs), rel=1e-5)
    assert metrics[-1]["loss"] < 0.1 * metrics[0]["loss"]
    assert exported_weights(tmp_path / "run").keys() == exported_weights(tiny_model.parent).keys()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Hi"}, "a chat needs messages"),
        ({"messages": [{"role": "assistant", "content": "Hi", "weight": -1}]}, "weight must be"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "an assistant message"),
        (
            {"messages": [{"role": r, "content": "#" * 300} for r in ("user", "assistant")]},
            "604 tokens",
        ),
    ],
)
def test_a_bad_chat_is_named_by_line_before_training(row, message, recipe, tmp_path):
    good = {"messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant")]}
    with pytest.raises(InputError, match=rf"chats\.jsonl, line 2: .*{message}"):
        agentrl.sft(recipe, sft={"chats": write_lines(tmp_path / "chats.jsonl", [good, row])})
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_sft_needs_a_teacher_whose_replies_fit(recipe):
    with pytest.raises(InputError, match="has no teacher"):
        agentrl.sft(recipe, env={"id": f"{PLUGINS}:AsTold"})
    with pytest.raises(RunError, match="teacher's reply has 5 tokens"):
        agentrl.sft(recipe, rollout={"max_turn_tokens": 2})


def test_limits_that_the_model_cannot_meet_are_refused(recipe, tiny_model, tmp_path):
    with pytest.raises(InputError, match="past the model's 512 tokens"):
        agentrl.train(recipe, rollout={"max_context": 513})
    with pytest.raises(InputError, match="enable_thinking: the chat template has no such"):
        agentrl.train(recipe, model={"template_options": {"enable_thinking": False}})
    with pytest.raises(InputError, match=r"engine\.cache_tokens"):
        agentrl.train(recipe, engine={"cache_tokens": 100})
    (shutil.copytree(tiny_model, tmp_path / "base") / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="has no chat template"):
        agentrl.train(recipe, model={"path": tmp_path / "base"})
