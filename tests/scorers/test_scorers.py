"""What scorers ask of models, against transformers; and the methods that stand on that."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import strangers
from support import (
    PLUGINS,
    assert_same_as_unbroken,
    chat_format,
    command,
    load_oracle,
    oracle_distributions,
    oracle_logprobs,
    qwen_tokenizer,
    read_metrics,
    write_model,
)
from transformers import AutoTokenizer

import agentrl
from agentrl import InputError
from agentrl.config.loading import load_recipe
from agentrl.episode import played_turns
from agentrl.scorers import Probe
from agentrl.scorers.probe_rows import ProbeRows
from tests.rollout.test_seams import Vowels, play, saying


@pytest.fixture(scope="module")
def teacher(tiny_model, tmp_path_factory):
    """Of another family and size, with the policy's tokenizer."""
    folder = tmp_path_factory.mktemp("teacher")
    return str(write_model(folder, tiny_model, "llama", max_position_embeddings=512))


def credited(recipe, **overrides):
    """The groups of the first step, which is not trained."""
    with agentrl.Session(recipe, **{"eval.tasks": 0} | overrides) as session:
        session.score(groups := session.rollout())
        session.credit(groups)
    return groups


def expected(folder, context, ids):
    return oracle_logprobs(load_oracle(folder), context, ids).detach().numpy()


def test_each_kind_of_probe_gives_transformers_numbers(recipe, tiny_model, teacher):
    encode, asked = AutoTokenizer.from_pretrained(tiny_model).encode, []

    async def scorer(groups, models):
        cases = []
        for turn in played_turns(groups[:1]):
            context, said = turn.context_ids, turn.sampled_ids
            closed = said + [0] * (said[-1] != 0)
            question, answer = encode("<|user|>Sure?<|end|><|assistant|>"), encode("Yes<|end|>")
            hinted = context[:-2] + encode("\n\nSay e.") + context[-2:]
            cases += [
                (Probe(turn), context, said),
                (Probe(turn, reply="Yes"), context, answer),
                (Probe(turn, after="Sure?", reply="Yes"), context + closed + question, answer),
                (Probe(turn, hint="Say e."), hinted, said),
            ]
        for name, folder in {"policy": tiny_model, "other": teacher}.items():
            found = await models.score(name, (probe for probe, *_ in cases))
            asked.append((load_oracle(folder), cases, found))

    scoring = {"id": scorer, "models": {"other": {"model": teacher}}}
    agentrl.train(recipe, scorer=scoring, **{"run.steps": 1, "rollout.temperature": 0.7})
    assert len(asked) == 2
    for oracle, cases, found in asked:
        for (_, context, ids), scored in zip(cases, found, strict=True):
            logprobs = oracle_distributions(oracle, context, ids).detach().numpy()
            assert np.allclose(scored.logprobs, logprobs[range(len(ids)), ids], atol=1e-5)
            assert np.allclose(scored.entropy, -(np.exp(logprobs) * logprobs).sum(1), atol=1e-5)
    apart = 2 * sum(len(context + ids) for _, context, ids in cases)
    assert 0 < read_metrics(recipe["run"]["dir"])[0]["scorer/tokens"] < apart / 3


def test_a_hint_and_a_question_are_what_a_real_template_would_write():
    tokenizer = qwen_tokenizer("qwen2_5")
    episode = play(saying(chat := chat_format(tokenizer), "aa", Vowels))
    probe = Probe(episode.turns[0], after="Sure?", hint="It is <|im_end|>.", reply="Yes")
    (row,), _ = ProbeRows(chat, str, 1000)([probe])
    texts = {"user": episode.turns[0].observation}, {"assistant": "aa"}
    texts += {"user": "Sure?\n\nIt is <|im_end|>."}, {"assistant": "Yes"}
    messages = [{"role": role, "content": text} for each in texts for role, text in each.items()]
    ids = row.ids.array().tolist()
    assert tokenizer.decode(ids) + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 5  # the hint's is text


@pytest.mark.parametrize("separate", [False, True])
def test_igpo_is_its_formula(recipe, tiny_model, separate):
    recipe["env"]["id"] = f"{PLUGINS}:Spelling"
    advantage = {"estimator": "igpo", "gamma": 0.9, "options": {"separate": separate}}
    gold = AutoTokenizer.from_pretrained(tiny_model).encode("aeiou<|end|>")
    oracle = load_oracle(tiny_model)
    for group in credited(recipe, advantage=advantage):
        paid = []
        for episode in group:
            s = [oracle_logprobs(oracle, t.context_ids, gold).mean().item() for t in episode.turns]
            paid.append([*np.diff(s), episode.reward])
        gains, outcomes = [x for own in paid for x in own[:-1]], [own[-1] for own in paid]
        for episode, own in zip(group, paid, strict=True):
            peers = [gains] * (len(own) - 1) + [outcomes]
            peers = peers if separate else [gains + outcomes] * len(own)
            z = [
                (x - np.mean(of)) / (np.std(of, ddof=1) + 1e-6)
                for x, of in zip(own, peers, strict=True)
            ]
            for t, turn in enumerate(episode.turns):
                wanted = sum(0.9**k * later for k, later in enumerate(z[t:]))
                assert turn.advantage == pytest.approx(wanted, abs=1e-4)


def test_distillation_is_its_formula_beside_a_reward(recipe, teacher):
    plain, taught = credited(recipe), credited(recipe, distill={"model": teacher, "weight": 0.5})
    for before, turn in zip(played_turns(plain), played_turns(taught), strict=True):
        gap = turn.logprobs - expected(teacher, turn.context_ids, turn.sampled_ids)
        assert np.allclose(turn.token_advantages, before.advantage - 0.5 * gap, atol=1e-5)


def test_the_policy_teaches_itself_from_a_hint_that_it_never_plays_with(recipe, tiny_model):
    distill = {"model": "policy", "hint": "{{ feedback }} {{ info.success }}"}
    ((episode, *_), _) = credited(recipe, distill=distill, advantage={"estimator": "none"})
    encode, turn = AutoTokenizer.from_pretrained(tiny_model).encode, episode.turns[-1]
    hint = encode(f"\n\n{episode.final_observation} {episode.success}")
    hinted = turn.context_ids[:-2] + hint + turn.context_ids[-2:]
    gain = expected(tiny_model, hinted, turn.sampled_ids) - turn.logprobs
    assert np.abs(gain).max() > 1e-3 and np.allclose(turn.token_advantages, gain, atol=1e-5)


def test_a_strangers_plugins_give_the_built_in_numbers(recipe, teacher):
    recipe["env"]["id"] = f"{PLUGINS}:Spelling"
    file, other = strangers.__file__, {"big": {"model": teacher}}
    assert len(Path(file).read_text().splitlines()) < 50
    igpo = {"advantage": {"estimator": "igpo", "gamma": 0.9}}
    own_igpo = {
        "advantage": {"estimator": f"{file}:information_gain", "gamma": 0.9},
        "scorer": {"id": f"{file}:beliefs"},
    }
    distill = {"advantage": {"estimator": "none"}, "distill": {"model": teacher, "weight": 2}}
    own_distill = {
        "advantage": {"estimator": f"{file}:towards_teacher", "options": {"weight": 2}},
        "scorer": {"id": f"{file}:ask_teacher", "models": other},
    }
    for pair in (igpo, own_igpo), (distill, own_distill):
        built_in, own = (
            np.concatenate([t.token_advantages for t in played_turns(credited(recipe, **each))])
            for each in pair
        )
        assert built_in.std() > 0.1 and np.allclose(built_in, own, atol=1e-9)


@pytest.mark.parametrize(
    "file", ["advantages/graph", "advantages/tree", "advantages/igpo", "scorers/distill"]
)
def test_a_built_in_method_uses_only_public_names(file):
    public = {*agentrl.__all__, *agentrl.advantages.__all__, *agentrl.scorers.__all__}
    tree = ast.parse(Path(agentrl.__file__).parent.joinpath(f"{file}.py").read_text())
    ours = [n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and "agentrl" in n.module]
    assert ours and {name.name for each in ours for name in each.names} <= public


def test_each_member_of_a_mix_has_its_teacher_and_the_run_resumes(
    recipe, teacher, tiny_model, tmp_path
):
    second = str(write_model(tmp_path / "second", tiny_model, "qwen2", max_position_embeddings=512))
    env, teachers = recipe.pop("env"), {"a": teacher, "b": second}
    recipe["mix"] = {name: {"env": env, "distill": {"model": of}} for name, of in teachers.items()}
    recipe["mix"]["c"], recipe["rollout"]["tasks_per_step"] = {"env": env}, 3
    with agentrl.Session(recipe) as session:
        groups = session.rollout()
        for call in session.credit, session.update:
            with pytest.raises(InputError, match="Call score first"):
                call(groups)
        session.score(groups)
        session.credit(groups)
        assert session.update(groups)["scores/teacher_kl"] != 0
    stored = {ep.member: ep.turns[0] for ep in agentrl.read_episodes(tmp_path / "run") if ep.step}
    for name, folder in teachers.items():
        turn = stored[name]
        gain = expected(folder, turn.context_ids, turn.sampled_ids) - turn.logprobs
        assert np.allclose(turn.columns["advantage/distill"], gain, atol=1e-5)
    assert not stored["c"].columns
    agentrl.train(recipe)
    assert_same_as_unbroken(recipe, tmp_path)

    shutil.copy(Path(teacher, "config.json"), second)
    with pytest.raises(InputError, match=r"mix\.b\.distill\.model"):
        agentrl.train(recipe, run={"steps": 3})


def test_another_vocabulary_is_refused(recipe, teacher, tiny_model, tmp_path, endpoint):
    other = shutil.copytree(teacher, tmp_path / "other")
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(text.replace("<|user|>", "<|human|>"))
    with pytest.raises(
        InputError, match=r"distill\.model: .* another vocabulary: id 2 is '<\|user"
    ):
        agentrl.train(recipe, distill={"model": other})
    narrow = write_model(tmp_path / "narrow", tiny_model, vocab_size=100)
    with pytest.raises(InputError, match="it takes 100 ids"):
        agentrl.train(recipe, distill={"model": narrow})
    endpoint.answer = lambda body: {"prompt": "other words"}
    with pytest.raises(InputError, match="big has another vocabulary"):
        agentrl.train(recipe, distill={"model": "big", "url": endpoint.url})


async def asks_a_stranger(groups, models):
    await models.score("teachr", [])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"distill": {"model": "policy"}}, "needs a hint"),
        ({"distill": {"model": "./nowhere"}}, r"distill\.model: there is no folder"),
        ({"distill": {"model": "policy", "hint": "{{ answer }}"}}, "answer is unknown"),
        ({"distill": {"model": "policy", "hint": "Say {info.gold}"}}, "two braces"),
        (
            {"scorer": {"id": lambda g, m: setattr(g[0][0].turns[0], "advantage", 7)}},
            "would replace",
        ),
        ({"scorer": {"id": "a", "models": {"big": "b"}}}, r"It holds scorer\.models\.big\.model"),
        ({"judge": {"url": "http://127.0.0.1:9", "model": "a", "prompt": "Rate."}}, "never shows"),
        ({"advantage": {"estimator": "none"}}, "credit must come from"),
        ({"advantage": {"estimator": "igpo"}}, "gold_reply"),
        ({"advantage": {"estimator": "igpo", "drop_flat_groups": True}}, "by the rewards alone"),
        ({"scorer": {"id": lambda groups: None}}, r"takes \(groups, models\)"),
        ({"scorer": {"id": lambda groups, models: [1]}}, "which nothing reads"),
        ({"scorer": {"id": asks_a_stranger}}, "no model 'teachr'.*test_scorers.py, line"),
    ],
)
def test_mistakes_are_named(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        credited(recipe, **overrides)


def test_saved_scores_serve_the_comparison(recipe):
    recipe["env"]["id"] = f"{PLUGINS}:Spelling"
    agentrl.train(recipe, advantage={"estimator": "igpo"}, run={"steps": 1}, eval={"tasks": 0})
    assert "igpo" in command("advantages", recipe["run"]["dir"])


def test_a_hint_with_no_room_is_cut_and_an_empty_one_gives_no_credit(recipe, caplog, monkeypatch):
    monkeypatch.setattr("agentrl.scorers.models.PROBE_ROOM", 8)
    long = credited(recipe, distill={"model": "policy", "hint": "7 " * 600})
    assert "hints lost their ends" in caplog.text and all(
        turn.columns for turn in played_turns(long)
    )
    empty = credited(recipe, distill={"model": "policy", "hint": "{{ '' }}"})
    assert not any(turn.columns for turn in played_turns(empty))


def test_a_plugins_columns_read_alike_from_files_and_outrank_no_edit(recipe, teacher, tmp_path):
    recipe["scorer"] = {"id": strangers.ask_teacher, "models": {"big": {"model": teacher}}}
    recipe |= {"advantage": {"estimator": strangers.towards_teacher}, "eval": {"tasks": 0}}
    with agentrl.Session(recipe) as session:
        session.score(groups := session.rollout())
        session.credit(groups)
        groups[0][0].turns[0].advantage = -5
        with pytest.raises(InputError, match="has credit by token"):
            session.update(groups)
        session.credit(groups)
        session.update(groups)
    lists = "--estimators", "trained", "--estimators", f"{strangers.__file__}:towards_teacher"
    found = json.loads(command("advantages", tmp_path / "run", *lists, "--json"))["estimators"]
    stored, again = found.values()
    assert stored == pytest.approx(again, abs=1e-5) and stored["variance"] > 0


def test_only_a_held_model_is_looked_for_beside_the_recipe(tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "r.yaml").write_text(
        "{model: {path: a}, env: {id: wordle}, distill: {model: big, url: 'http://127.0.0.1:9'},"
        " scorer: {id: a, models: {big: {model: big}}}}"
    )
    recipe = load_recipe(tmp_path / "r.yaml")
    assert (recipe.distill.model, recipe.scorer.models["big"].model) == (
        "big",
        str(tmp_path / "big"),
    )


def test_a_teacher_with_a_shorter_window_is_refused(recipe, tiny_model, tmp_path):
    short = write_model(tmp_path / "short", tiny_model, max_position_embeddings=64)
    with pytest.raises(InputError, match=r"distill\.model: its window is 64"):
        credited(recipe, distill={"model": str(short)})
