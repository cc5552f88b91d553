import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from agentrl_envs.math import Math, grade, grading
from agentrl_envs.math.calculator import calculator
from hypothesis import given
from hypothesis import strategies as st
from support import write_lines

import agentrl
from agentrl import Action, ToolError
from agentrl.config.playing import TasksConfig
from agentrl.env.tasks.files import read_tasks


def step(env, action):
    return asyncio.run(env.step(action))


def grade_all(pairs):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(lambda pair: grade(*pair), pairs))


@pytest.mark.parametrize(
    ("response", "gold", "right"),
    [
        (r"\boxed{x-y=0}", "x+y=0", False),
        (r"\boxed{x+y=0}", "x+y=0", True),
        ("Answer: 35", "3.5", False),
        ("Answer: -5", "5", False),
        ("Answer: 25", "025", True),
        (r"\boxed{025}", 25, True),
        ("Answer: Oslo or Bergen", "Oslo", False),
        ("Answer: Oslo", "Oslo", True),
        ("Answer: 17 or 18", "18", False),
        ("3 + 4 = 7\n#### 1,018", "1018", True),
        ("**Answer:** $\\frac{1}{2}$.\nI checked it 3 times.", "0.5", True),
        ("Answer: 18 eggs", "18", True),
        ("Answer: $18", "18", True),
        ("Answer: 3\nNo, wait: \\boxed{4}", "4", True),
        ("\\boxed{3}\nAnswer: 4", "4", True),
        ("", "4", False),
        ("Answer: .5", "5", False),
        ("Final Answer: The final answer is 1,023. I hope it is correct.", "1023", True),
        (r"\boxed{-2} \quad \text{and} \quad \boxed{1}", "1, -2", True),
        ("**Final Answer:**\n18", "18", True),
        ("Answer:\n\\[\n\\frac{1}{2}\n\\]", "0.5", True),
        ("\\boxed{18}\n\n#### Verification\nThe answer is right.", "18", True),
        ("#### Step 3\nCompute.\nSo the answer is 18. Done in 3 steps.", "3", False),
        ("#### Step 3\nCompute.\nSo the answer is 18. Done in 3 steps.", "18", True),
        ("a: 5\nb: 7\nThe sum is 12.", "5", False),
        (r"Answer: 2\sqrt{3} cm", "2", False),
        (r"Answer: 2\sqrt{3} cm", r"2\sqrt{3}", True),
        ("Answer: 3xy + 1", "1", False),
        ("Answer: 17 OR 18", "18", False),
        ("Answer: maybe 17, 18", "18", False),
        (r"$\boxed{17}$ or $\boxed{18}$", "18", False),
        (r"The final answer is $18$. I hope it is correct. Actually \boxed{17}", "18", False),
        (r"\boxed{17} wait, no. The right one is \boxed{18}", "18", True),
        (r"\boxed{18", "18", False),
        (r"\boxed{0.00001}", 0.00001, True),
        (r"\boxed{4.5 \times 10^{33}}", "4.5e33", True),
        (r"\boxed{3000}", "3e3", True),
        (r"\boxed{2e-3}", "0.002", True),
        (r"\boxed{6e1}", "3e2", False),
        (r"\boxed{0.0000003}", "0.0000004", False),
        (r"\boxed{x = 0.0000003}", "0.0000004", False),
        (r"\boxed{(1, 3e-8)}", "(1, 4e-8)", False),
        (r"\boxed{1.6 \times 10^{-19}}", r"9.1 \times 10^{-31}", False),
        (r"\boxed{1.6 \times 10^{-19} \text{ C}}", 1.6e-19, True),
        (r"\boxed{\frac{1}{2^{70}}}", r"\frac{1}{2^{80}}", False),
        (r"\boxed{\frac{1}{2^{70}}}", "2^{-70}", True),
        (r"\boxed{0}", "1e-9", False),
        (r"\boxed{0.333333}", r"\frac{1}{3}", True),
        (r"\fbox{12}", "12", True),
        (r"\boxed {12} and 13", "12", True),
        ("<answer>12</answer> of 13", "12", True),
        ("\\boxed{\uff11\uff12}", "12", True),
        (r"\boxed{10\,000}", "10000", True),
        ("\\boxed{\u221a2}", r"\sqrt{2}", True),
        (r"\boxed{C: 12 apples}", "C", True),
        (r"\boxed{\textbf{(C) } 12}", "C", True),
        (r"\boxed{B: 12 apples}", "C", False),
        (r"\boxed{(C) or (D)}", "C", False),
        (r"\boxed{5\text{ million}}", "5", False),
        (r"\boxed{5\text{ million}}", "5000000", True),
        ("Answer: 5 million", "5", False),
        (r"\boxed{2:30}", "1:15", False),
        (r"\boxed{(A) B C D}", "A", False),
        (r"\boxed{(A), C}", "A", False),
        (r"\boxed{C: vitamin D.}", "C", True),
        (r"\boxed{3e-7, 5e-8}", "4e-7, 1e-8", False),
        (r"\boxed{5e-8, 3e-7}", "3e-7, 5e-8", True),
        (r"\boxed{1/2\times 10^{3}}", "500", True),
        (r"\boxed{2e - 1}", "2e-1", True),
        (r"\boxed{42} I used <answer></answer>", "42", True),
        (r"\boxed{1:15}", "1:15", True),
        (r"\boxed{on}", "no", False),
        (r"\boxed{\text{No}}", "no", True),
        (r"\boxed{4\text{ or 5 or 6}}", "4", False),
        (r"\boxed{5\text{, 6, 7}}", "5", False),
        (r"\boxed{5\text{ or more}}", "5", False),
        (r"\boxed{5\text{ dozen}}", "5", False),
        (r"\boxed{5\text{ thousandths}}", "5", False),
        (r"\boxed{5\text{ squared}}", "5", False),
        (r"\boxed{5\text{ and a half}}", "5", False),
        (r"\boxed{5\text{ units squared}}", "5", True),
        (r"\boxed{5\text{ months}}", "5", True),
        ("Answer: not 4", "4", False),
        ("Answer: not C", "C", False),
        ("Answer: anything but 12", "12", False),
        ("Answer: more than **12**", "12", False),
        ("Answer: 12 more eggs than Ann", "12", True),
        ("Answer: the least is 12", "12", True),
        (r"\boxed{1 3}", "4", False),
        (r"\boxed{1 \over 2}", "0.5", True),
        (r"\boxed{2024-01-05}", "2023-01-04", False),
        (r"\boxed{1/2/2024}", "2/4/2024", False),
        (r"\boxed{01/02/2024}", "1/2/2024", True),
        (r"\boxed{101_2}", "101_3", False),
        (r"\boxed{101_{2}}", "101_2", True),
        (r"\boxed{5\text{ kg}}", r"5\text{ g}", False),
        (r"\boxed{5\text{ grams}}", r"5\text{ g}", True),
        (r"\boxed{5}", r"5\text{ g}", True),
        (r"\boxed{5 hours}", "5 minutes", False),
        (r"\boxed{York New}", "New York", False),
        (r"\boxed{\text{new york}}", "New York", True),
        ("\\boxed{6.02\u00d710\u00b2\u00b3}", "6.02e23", True),
        (r"\boxed{6.02*10**23}", "6.02e23", True),
        ("\\boxed{\u00bd}", "0.5", True),
        ("\\boxed{x\u00b2}", "x^2", True),
        (r"\boxed{1 000}", "1000", True),
        (r"\boxed{12000}", "12 000", True),
        (r"\boxed{2:30 pm}", "2:30 PM", True),
        (r"\boxed{2:30\text{ p.m.}}", "2:30 PM", True),
        (r"\boxed{2:30 am}", "2:30 PM", False),
        (r"\boxed{Option C}", "C", True),
        (r"\boxed{Option C or D}", "C", False),
    ],
)
def test_verdicts(response, gold, right):
    assert grade(response, gold) is right


def test_a_coroutine_gets_the_same_verdict_and_a_bad_gold_is_an_error():
    async def inside_a_loop():
        return grade(r"\boxed{0.5}", r"\frac12")

    assert asyncio.run(inside_a_loop())
    with pytest.raises(agentrl.WorkerError, match="gold answer"):
        grade("4", "")
    with pytest.raises(ValueError, match="got nan"):
        grade("4", float("nan"))


def test_repeating_the_question_earns_nothing():
    env = Math()
    a, b = map(int, re.findall(r"\d+", env.reset(seed=0)[0]))
    replies = [f"It is {a} + {b}", f"\\boxed{{{a} + {b}}}", f"\\boxed{{{a} + {b} = {a + b}}}"]
    assert [step(env, reply)[1] for reply in replies] == [0, 0, 1]


PRIMES = {"choices": ["4", "7", "8", "9"]}


@pytest.mark.parametrize(
    ("row", "paid", "unpaid"),
    [
        ({"answer": 42}, [r"42^\circ", r"\$42"], [r"17^\circ+25^\circ", r"\$17 + \$25"]),
        ({"answer": 42}, [r"42\text{ m}^2"], [r"17\quad+\quad25", "17 + [25]", "17 ++ 25"]),
        ({"answer": r"\$42"}, ["42"], ["17 + 25"]),
        ({"answer": "42 apples"}, ["42", "42 apples"], ["17 + 25"]),
        ({"answer": "x = 42"}, ["42"], ["17 + 25", "41 + e^0"]),
        ({"answer": "2x"}, ["3x - x"], []),
        ({"answer": ["4", "four"]}, ["4", "Four"], ["5", "2 + 2"]),
        (PRIMES | {"answer": 7}, ["B", "7"], ["A"]),
        ({"choices": ["2", "1"], "answer": "1"}, ["B", "1"], ["A"]),
        ({"choices": {"label": ["1", "2"], "text": ["x", "y"]}, "answer": 1}, ["1"], ["2"]),
    ],
)
def test_what_a_row_pays_for(row, paid, unpaid):
    (env := Math()).reset(options={"task": {"prompt": "Q?"} | row})
    assert [each for each in paid + unpaid if step(env, f"\\boxed{{{each}}}")[1]] == paid


def test_a_gold_with_two_readings_is_an_error():
    for row, message in [
        ({"answer": [1, -2]}, "if all are needed, write '1, -2'"),
        *((PRIMES | {"answer": gold}, "set env.options.choices_from") for gold in ("0", 1, 4)),
    ]:
        with pytest.raises(ValueError, match=message):
            Math().reset(options={"task": {"prompt": "Q?"} | row})


@pytest.mark.parametrize(
    ("first", "gold", "letter"), [(0, "0", "A"), (0, 1, "B"), (1, 1, "A"), (1, 4, "D")]
)
def test_choices_are_counted_from_the_given_number(first, gold, letter):
    env, task = Math(choices_from=first), PRIMES | {"prompt": "Q?"}
    env.reset(options={"task": task | {"answer": gold}})
    assert [each for each in [*"ABCD", gold] if step(env, f"\\boxed{{{each}}}")[1]] == [letter]
    with pytest.raises(ValueError, match="no choice's number"):
        env.reset(options={"task": task | {"answer": 0 if first else 4}})


def test_time_in_the_graders_queue_is_not_charged_to_the_environment(
    recipe, endpoint, tmp_path, monkeypatch
):
    worker = grading.__file__.replace("grading.py", "in_worker.py:is_right")
    pool = agentrl.WorkerPool(worker, size=2, timeout=2)
    monkeypatch.setattr(grading, "pool", lambda function: pool)
    answers = ["9^{9^{9^{9^9}}}"] * 3 + ["4"] * 50
    rows = [{"prompt": f"\\boxed{{{answer}}} {n}", "answer": 4} for n, answer in enumerate(answers)]
    endpoint.answer = lambda body: body["messages"][0]["content"]
    recipe["env"] = {"id": "math", "timeout": 1, "options": {"prompt": "{{ problem }}"}}
    recipe |= {
        "tasks": {"eval": write_lines(tmp_path / "t.jsonl", rows)},
        "eval": {"url": endpoint.url},
    }
    with closing(pool):
        result = agentrl.evaluate(recipe)
    assert (result["endings"], result["success"]) == ({"terminated": 53}, 50 / 53)


def test_the_grader_agrees_with_public_labels(real_data):
    files = sorted((real_data / "grader").glob("*.jsonl"))
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    verdicts = grade_all((row["response"], row["gold"]) for row in rows)
    agreed = sum(verdict == row["match"] for verdict, row in zip(verdicts, rows, strict=True))
    assert len(rows) == 1833 and agreed >= 0.99 * len(rows)


@pytest.mark.parametrize("form", ["So it is $\\boxed{%s}$.", "Answer: %s"])
def test_every_real_gold_matches_itself(real_data, form):
    tasks = read_tasks(TasksConfig(train=str(real_data / "math/*")), "train")
    golds = sorted({task["answer"] for task in tasks})
    verdicts = grade_all((form % gold, gold) for gold in golds)
    assert [gold for gold, right in zip(golds, verdicts, strict=True) if not right] == []


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_the_calculators_result_for_the_teachers_call_is_the_right_answer(level):
    for seed in range(20):
        env = Math(level=level, use_calculator=True)
        assert env.reset(seed=seed)[1]["tools"]
        (result,), _, over, _, _ = step(env, env.demonstrate(0.0, np.random.default_rng(seed)))
        assert not over and step(env, f"\\boxed{{{result.content}}}")[1:3] == (1.0, True)


def test_no_evaluation_problem_is_trained_on():
    env = Math()
    train, held_out = (
        {env.reset(seed=seed, options={"split": split})[0] for seed in range(2000)}
        for split in ("train", "eval")
    )
    assert len(held_out) > 200 and not train & held_out


def test_another_try_follows_a_wrong_answer():
    env, task = Math(tries=2), {"task": {"prompt": "Two and two?", "answer": 4}}
    assert env.reset(options=task)[0].startswith("Two and two?\nPut your final answer")
    assert step(env, "Answer: 5")[:3] == ("That is not right. Try again.", 0, False)
    assert step(env, "Answer: 4")[1:3] == (1, True)
    env.reset(options=task)
    assert [step(env, "Answer: 5")[1:3] for _ in range(2)] == [(0, False), (0, True)]


@pytest.mark.parametrize(
    ("expression", "result"),
    [("0.1 + 0.2", "3/10"), (" -2^3 * (7 // 2) % 5", "1"), ("2**-2", "1/4")],
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    ["9^9^9^9", "1/0", "0^-1", "2^0.5", "abs(1)", "'a' * 3", "True", "1e999", "1+" * 500, "\0"],
)
def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(ToolError):
        calculator(expression)


@given(st.text("0123456789+-*/%^().e ", max_size=30))
def test_no_expression_makes_the_calculator_fail(expression):
    call = agentrl.ToolCall("", "calculator", {"expression": expression})
    assert asyncio.run(agentrl.Toolbox([calculator]).run([call]))[0].content


REWARD_FILE = """
REWARD_TYPE = "{kind}"

def one(sample):
    thought = float(sample["response"].startswith("<think>"))
    gold = float(sample["ground_truth"])
    return {{"overall": gold + sample["response_length"], "format": thought}}

def many(samples):
    return [one(sample) for sample in samples]

def broken(sample):
    return {{"overall": None}}
"""


@pytest.mark.parametrize(("kind", "function"), [("batch", "many"), ("sequential", "one")])
def test_an_easyr1_reward_file_sees_the_whole_reply(kind, function, recipe, tmp_path):
    (file := tmp_path / "reward.py").write_text(REWARD_FILE.format(kind=kind))
    env = Math(reward_function=f"{file}:{function}")
    env.reset(options={"task": {"prompt": "Q", "answer": "100"}})
    action = Action("Answer: 100")
    action.reply, action.reply_tokens = "<think>Hmm.</think>Answer: 100", 9
    assert step(env, action)[1:] == (109, True, False, {"success": True, "rewards": {"format": 1}})

    recipe["tasks"] = {
        "eval": write_lines(tmp_path / "t.jsonl", [{"problem": "Q", "answer": "100"}])
    }
    recipe["env"] = {"id": "math", "options": {"reward_function": f"{file}:{function}"}}
    assert agentrl.evaluate(recipe)["reward"] == 100 + 5


def test_a_reward_function_that_gives_no_number_fails_the_episode(recipe, tmp_path):
    (file := tmp_path / "reward.py").write_text(REWARD_FILE.format(kind="sequential"))
    with pytest.raises(agentrl.RunError, match="finite `overall`"):
        agentrl.evaluate(
            recipe, env={"id": "math", "options": {"reward_function": f"{file}:broken"}}
        )


@pytest.mark.parametrize(
    ("parts", "shown"),
    [
        ({"input": "17 and 25"}, "Q?\n\n17 and 25\n"),
        ({"Body": "Ann has 17."}, "Ann has 17.\n\nQ?\n"),
        ({"choices": ["4", "7"]}, "Q?\n\nA. 4\nB. 7\n"),
        ({"choices": {"label": ["1", "2"], "text": ["x", "y"]}}, "Q?\n\n1. x\n2. y\n"),
        ({"input": "Q?", "Hint": "It is 42."}, "Q?\nPut"),
        ({"prompt": "Is it above 170?", "input": "17"}, "Is it above 170?\n\n17\n"),
        ({"prompt": "Is it above 17?", "input": "17"}, "Is it above 17?\n\n17\n"),
        ({"input": 0}, "Q?\n\n0\n"),
        ({"A": 0, "B": 7}, "Q?\n\nA. 0\nB. 7\n"),
        ({"option_a": "4", "option_b": "7"}, "Q?\n\nA. 4\nB. 7\n"),
        (
            {"passage": "P.", "instruction": "Read.", "question": "Why?"},
            "Read.\n\nP.\n\nQ?\n\nWhy?",
        ),
    ],
)
def test_a_question_is_shown_with_its_parts(parts, shown, caplog):
    opening, _ = Math().reset(options={"task": {"prompt": "Q?", "answer": 42} | parts})
    assert opening.startswith(shown) and "42" not in opening
    assert ("does not see these columns: Hint" in caplog.text) == ("Hint" in parts)


def test_messages_get_the_parts_that_they_lack():
    task = {"prompt": [{"role": "user", "content": "Ann. Q?"}], "answer": "B", "context": "Ann."}
    assert Math().reset(options={"task": task})[0] == task["prompt"]
    (message,) = Math().reset(options={"task": task | {"options": ["4", "7"]}})[0]
    assert message == {"role": "user", "content": "Ann. Q?\n\nA. 4\nB. 7"}


def test_an_easyr1_reward_does_not_pay_for_half_an_answer(tmp_path):
    (file := tmp_path / "reward.py").write_text(
        "def score(samples):\n"
        "    return [{'overall': float(s['response'].endswith('12'))} for s in samples]\n"
    )
    for cut_off in (False, True):
        (env := Math(reward_function=f"{file}:score")).reset(
            options={"task": {"prompt": "Q", "answer": "12"}}
        )
        (action := Action("Answer: 12")).cut_off = cut_off
        assert step(env, action)[1] == (not cut_off)
