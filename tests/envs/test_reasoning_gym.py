"""Reasoning Gym's datasets. The oracle is the package itself, called in this process."""

import asyncio
import dataclasses
import sys

import numpy as np
import pytest
from agentrl_envs.reasoning_gym import ReasoningGym
from agentrl_envs.reasoning_gym import env as adapter
from pydantic_core import to_jsonable_python

import agentrl
from agentrl import Action, WorkerPool

pytestmark = [
    pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:loadtxt"),
]

# Their questions depend on the order of a set, so only a worker can generate them again.
FOLLOW_THE_HASH_SEED = ("isomorphic_strings", "polynomial_multiplication", "ransom_note")
EVALUATE_THE_ANSWER = (
    "binary_matrix countdown intermediate_integration n_queens polynomial_multiplication puzzle24 "
    "simple_integration spiral_matrix string_insertion"
).split()


@pytest.fixture(scope="module", autouse=True)
def one_worker():
    """Each takes seconds to import the package."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter.os, "cpu_count", lambda: 1)
        adapter._pool(20)
    yield
    adapter._pool(20).close()
    adapter._pool.cache_clear()


@pytest.fixture(scope="module")
def package():
    import reasoning_gym

    return reasoning_gym


def start(seed=0, split="train", **options):
    env = ReasoningGym(**options)
    return env, *asyncio.run(env.reset(seed=seed, options={"split": split}))


def pay(env, answer):
    return asyncio.run(env.step(Action(f"So <answer>7</answer>? No: <answer>{answer}</answer>")))


def expected(dataset, answer, entry):
    try:
        return dataset.score_answer(answer or None, entry)
    except Exception:
        return dataset.score_answer(None, entry)


@pytest.mark.slow
def test_every_dataset_asks_and_pays_as_the_package_does(package):
    names = sorted(package.factory.DATASETS.keys() - {"composite", "game_of_life_halting"})
    assert len(names) > 100
    for name in names:
        # Spelling out each default as a recipe would shows that every option gets through.
        defaults = dataclasses.asdict(package.factory.DATASETS[name][1]())
        options = {
            k: to_jsonable_python(v) for k, v in defaults.items() if k not in ("seed", "size")
        }
        env, question, info = start(dataset=name, options=options, eval_share=0)
        dataset = package.create_dataset(name, seed=info["dataset_seed"], size=1)
        entry = dataset[0]
        if name in FOLLOW_THE_HASH_SEED:
            entry = entry | {"answer": info["gold_reply"][len("<answer>") : -len("</answer>")]}
        elif name != "list_functions":  # it draws from the global `random`
            assert question.startswith(entry["question"]), name
        gold = (entry["answer"] or "1").strip()
        for answer in (gold, f"It is {gold}", gold[:-1].strip(), "", "-3.5", "[1, 2]", "x + 1"):
            assert pay(env, answer)[1] == expected(dataset, answer, entry), (name, answer)


def test_only_the_right_answer_to_halting_is_paid():
    env, _, info = start(dataset="game_of_life_halting")
    gold = "True" if "True" in info["gold_reply"] else "False"
    paid = {answer: pay(env, answer)[1] for answer in ("True", "False", "junk", "")}
    assert paid == {"True": 0, "False": 0, "junk": 0, "": 0} | {gold: 1}


@pytest.mark.parametrize(
    ("name", "rewrite", "reward"),
    [
        ("spiral_matrix", lambda gold: str(list(map(int, gold.split()))), 0.1),
        ("string_insertion", lambda gold: str(list(gold)), 0.1),
        ("n_queens", lambda gold: str([row.split() for row in gold.splitlines()]), 0.5),
        ("countdown", lambda gold: f"abs(({gold}))", 1),
        ("simple_integration", lambda gold: f"{gold} + sqrt(2)*sin(pi/7) + log(E)", 1),
    ],
)
def test_data_and_formulas_in_another_form_earn_what_the_package_pays(
    package, name, rewrite, reward
):
    env, _, info = start(dataset=name)
    dataset = package.create_dataset(name, seed=info["dataset_seed"], size=1)
    answer = rewrite(dataset[0]["answer"])
    assert pay(env, answer)[1] == dataset.score_answer(answer, dataset[0]) == reward


@pytest.mark.parametrize("name", EVALUATE_THE_ANSWER)
def test_an_answer_runs_no_code(package, name, tmp_path):
    mark = tmp_path / "ran"
    code = f"open({str(mark)!r}, 'w')"
    env, _, _ = start(dataset=name)
    for answer in (code, f"sin({code!r})", f"[{code} for _ in [1]]", f"eval({code!r})"):
        assert pay(env, answer)[1] <= 0.01
        assert not mark.exists()
    dataset = package.create_dataset(name, seed=0, size=1)
    dataset.score_answer(f"__import__('pathlib').Path({str(mark)!r}).touch()", dataset[0])
    assert mark.exists()  # so the package alone would have run it


def test_an_answer_that_breaks_or_stalls_its_scorer_is_paid_as_no_answer():
    _, reward, _, _, info = pay(start(dataset="prime_factorization")[0], "junk")
    assert (reward, info["metrics"]) == (0, {"unreadable": 1}) and "ValueError" in info["error"]
    env, _, _ = start(dataset="countdown")
    env._pool = WorkerPool("agentrl_envs.reasoning_gym.in_worker:serve", size=1, timeout=3)
    _, reward, _, _, info = pay(env, "9**9**9**9")
    env._pool.close()
    assert (reward, info["error"]) == (0.01, "no answer in 3 s")


def test_workers_agree_on_a_task_that_follows_the_order_of_a_set():
    other = WorkerPool("agentrl_envs.reasoning_gym.in_worker:serve", size=1)
    for name in (*FOLLOW_THE_HASH_SEED, "list_functions"):
        _, question, info = start(dataset=name)
        again = other.call_blocking("generate", name, "{}", info["dataset_seed"])
        assert question.startswith(again[0])
    other.close()


def test_no_question_is_in_both_splits():
    few = {"dataset": "gcd", "options": {"max_value": 9}}
    train, held = ({start(n, split, **few)[1] for n in range(60)} for split in ("train", "eval"))
    assert len(train) > 2 * len(held) > 0 and not train & held
    one = {"dataset": "gcd", "options": {"min_value": 1, "max_value": 2}, "eval_share": 0.1}
    with pytest.raises(agentrl.InputError, match="too few different questions"):
        start(split="eval", **one)
    assert "GCD" in start(split="eval", **one | {"eval_share": 0})[1]


def test_a_cut_off_reply_counts_only_with_a_closed_tag():
    def cut(tag, ending):
        env, _, info = start(dataset="gcd", answer_tag=tag)
        reply = Action(info["gold_reply"][:ending])
        whole = asyncio.run(env.step(reply))[1]
        reply.cut_off = True
        return whole, asyncio.run(env.step(reply))[1]

    assert [cut("answer", None), cut("answer", -1), cut(None, None)] == [(1, 1), (0, 0), (1, 0)]


def test_a_composite_mixes_datasets_and_its_teacher_knows_them():
    parts = [{"name": name, "weight": 1, "config": {}} for name in ("gcd", "leg_counting")]
    kinds, rng = set(), np.random.default_rng(0)
    for seed in range(8):
        env, question, _ = start(seed, dataset="composite", options={"datasets": parts})
        kinds.add("legs" in question)
        assert asyncio.run(env.step(asyncio.run(env.demonstrate(1, rng))))[4]["success"]
    assert kinds == {True, False}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"dataset": "soduku"}, "no dataset 'soduku'. Did you mean 'sudoku'"),
        ({"dataset": "gcd", "options": {"max_val": 3}}, "no option 'max_val'. Did you mean"),
        ({"dataset": "gcd", "options": {"max_value": "big"}}, "max_value: Input should be"),
        ({"dataset": "gcd", "options": {"min_numbers": 1}}, "min_numbers must be at least 2"),
        ({"dataset": "gcd", "options": {"seed": 1}}, "Set run.seed"),
    ],
)
def test_a_wrong_recipe_is_refused(options, said):
    with pytest.raises(agentrl.InputError, match=said):
        ReasoningGym(**options)


def test_a_missing_option_is_named():
    with pytest.raises(agentrl.InputError, match=r"^env.options.dataset: required, but not set.$"):
        agentrl.check_env("reasoning-gym")


def test_without_the_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(agentrl.InputError, match="pip install 'reasoning-gym"):
        ReasoningGym(dataset="not yet checked")


@pytest.mark.parametrize("name", ["countdown", "mini_sudoku", "spell_backward"])
def test_check_env_passes(name):
    agentrl.check_env("reasoning-gym", env={"options": {"dataset": name}})
