import asyncio
import random
import re
import subprocess
import sys
import time

import pytest
from support import PLUGINS, write_lines

import agentrl
from agentrl.authoring.check_env.api import run_checks
from agentrl.authoring.check_env.findings import Check

# Raised as an error, so that a test that expects none fails on one.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Sound(agentrl.Env):
    """Three tries at a digit. Each class below breaks it in one way."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret, self.left = self.draw(), 3
        return "Guess my digit.", {}

    def draw(self):
        return int(self.np_random.integers(10))

    def step(self, action):
        self.left -= 1
        won = action == str(self.secret)
        over = won or not self.left
        said = f"It was {self.secret}." if over else self.hint(action)
        return said, self.pay(won, action), over, False, {"success": won}

    def hint(self, action):
        return "No."

    def pay(self, won, action):
        return float(won)

    def demonstrate(self, skill, rng):
        return str(self.secret if self.left < 3 else -1)


class RestoresNothing(Sound):
    def snapshot(self):
        return self.left

    def restore(self, snapshot):
        pass


class FourValues(Sound):
    def step(self, action):
        return super().step(action)[:4]


class BareReset(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class NoOptions(Sound):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class FailsToClose(Sound):
    def close(self):
        raise OSError("no socket")


class NanOnAWin(Sound):
    def pay(self, won, action):
        return float("nan") if won else 0.0


class NoRewardOnALoss(Sound):
    def pay(self, won, action):
        return 1.0 if won else None


class ChokesOnEmpty(Sound):
    def hint(self, action):
        return f"Not {action[0]}."


class TakesOnlyNumbers(Sound):
    """Few of its episodes get through, and those must not be taken for typical."""

    demonstrate = agentrl.Env.demonstrate

    def pay(self, won, action):
        return float(int(action) == self.secret)


class ChokesOnHuge(Sound):
    def hint(self, action):
        return f"Not {int(action) % 10}." if re.fullmatch("[0-9]+", action) else "No."


class ChokesOnNonsense(Sound):
    def hint(self, action):
        return action.encode("ascii").decode()[:5]


class ChokesOnAToolCall(Sound):
    @agentrl.tool
    def share(self, people: int) -> float:
        """Split ten."""
        return 10 / people

    def reset(self, *, seed=None, options=None):
        self.toolbox = agentrl.Toolbox([self.share])
        return super().reset(seed=seed)[0], {"tools": self.toolbox.schemas}

    async def step(self, action):
        await self.toolbox.run(action.tool_calls)
        return super().step(action)


class Unseeded(Sound):
    def draw(self):
        return random.SystemRandom().randrange(10)


class KeepsHistory(Sound):
    history = []  # noqa: RUF012

    def hint(self, action):
        self.history.append(action)
        return f"No, after {len(self.history)} tries."


class SharesItsSecret(Sound):
    """It repeats when played alone."""

    def reset(self, *, seed=None, options=None):
        opening = super().reset(seed=seed)
        type(self).secret = vars(self).pop("secret")
        return opening


class SeedsTheGlobalGenerator(Sound):
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed)

    def hint(self, action):
        return f"No, and not {random.randrange(10, 1000)}."


class NeverEnds(Sound):
    def step(self, action):
        return "Again.", float(action == str(self.secret)), False, False, {}


class Sleeps(Sound):
    def hint(self, action):
        time.sleep(0.11 * (action == "-1" and self.secret % 2))
        return "No."


class SleepsInACoroutine(Sleeps):
    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


class Backtracks(Sound):
    def hint(self, action):
        return str(re.fullmatch(r"(9+)+x", action))


class PaysTheSame(Sound):
    def pay(self, won, action):
        return self.secret * (self.left == 2)  # by task, but not by action


class LongPrompt(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] * 100, {}


class LongHints(Sound):
    def hint(self, action):
        return "Not at all. " * 100


class WordyTeacher(Sound):
    def demonstrate(self, skill, rng):
        return "Hmm. " * 50 if self.left == 3 else str(self.secret)


def checked(env_class, tokenizer=None, **overrides):
    name = f"{__name__}:{env_class.__name__}"
    return run_checks(name, overrides, tokenizer and str(tokenizer), skip=())[0]


@pytest.mark.parametrize(
    ("env_class", "check", "problem"),
    [
        (FourValues, "contract", "must return (observation, reward, terminated, truncated, info)"),
        (BareReset, "contract", "must return (observation, info), got 'Guess my digit.'"),
        (NoOptions, "contract", "unexpected keyword argument 'options'"),
        (FailsToClose, "contract", "close raised OSError: no socket"),
        (NanOnAWin, "finite", "the reward must be a finite number, got nan"),
        (NoRewardOnALoss, "finite", "got None"),
        (ChokesOnEmpty, "actions", "Given the action '',"),
        (TakesOnlyNumbers, "actions", "raised ValueError: invalid literal for int()"),
        (ChokesOnHuge, "actions", "(100,000 characters)"),
        (ChokesOnNonsense, "actions", "raised UnicodeEncodeError"),
        (ChokesOnAToolCall, "actions", 'Given the call share {"people": 0}'),
        (Unseeded, "seeding", "With the same seed and actions"),
        (KeepsHistory, "isolation", "changes in KeepsHistory.history"),
        (SharesItsSecret, "isolation", "beside another instance"),
        (SeedsTheGlobalGenerator, "isolation", "beside another instance"),
        (NeverEnds, "endings", "not even the teacher's"),
        (Sleeps, "blocking", "step holds up the event loop"),
        (SleepsInACoroutine, "blocking", "step holds up the event loop"),
        (PaysTheSame, "signal", "no action changed a task's total reward"),
        (RestoresNothing, "snapshots", "Restored after turn 1, "),
        (LongPrompt, "budget", "tokens fill rollout.max_context (512)"),
        (LongHints, "budget", "The teacher's episode fills rollout.max_context (512) after turn 1"),
        (WordyTeacher, "budget", "past rollout.max_turn_tokens (128)"),
    ],
)
def test_each_fault_fails_its_own_check_and_no_other(env_class, check, problem, tiny_model):
    report = checked(env_class, tiny_model if check == "budget" else None)
    (failure,) = (finding for finding in report.findings if finding.fails)
    assert (failure.check, problem in failure.problem) == (check, True), report
    assert f"FAILED  {check}: " in str(report) and f"Fix: {failure.fix}" in str(report)


def test_a_sound_environment_passes_every_check(tiny_model):
    lines = str(checked(Sound, tiny_model)).splitlines()
    assert [line.split()[:2] for line in lines[:-1]] == [["ok", f"{check}:"] for check in Check]


def test_a_check_that_could_not_run_is_not_called_ok():
    report = checked(BareReset)
    assert set(report.skipped) == set(Check) and "ok " not in str(report).replace("tok", "")


def test_a_call_that_never_returns_is_broken_off():
    (finding,) = checked(Backtracks, **{"env.timeout": 2}).findings
    assert finding.check == "blocking" and "(100,000 characters), a call did not" in finding.problem


def test_waiting_is_no_fault_in_a_thread_or_when_awaited():
    class Awaits(Sound):
        async def step(self, action):
            await asyncio.sleep(0.11 * (action == "-1" and self.secret % 2))
            return super().step(action)

    agentrl.check_env(Awaits)
    agentrl.check_env(Sleeps, env={"runs_in": "thread"})


def test_without_a_teacher_a_sparse_reward_and_no_ending_are_only_warnings():
    class Password(agentrl.Env):
        def reset(self, *, seed=None, options=None):
            return "Say it.", {}

        def step(self, action):
            return "No.", float(action == "swordfish"), action == "swordfish", False, {}

    with pytest.warns(UserWarning) as warned:
        agentrl.check_env(Password)
    assert [str(w.message).split(":")[0] for w in warned] == [
        "Password, endings",
        "Password, signal",
    ]


def test_a_rewritten_history_and_a_tight_context_are_warnings(tiny_model):
    (rows,) = checked(Sound, tiny_model, agent={"id": f"{PLUGINS}:Forgetful"}).findings
    assert (rows.check, rows.fails) == ("rows", False) and "3 turns takes 2 rows" in rows.problem
    (budget,) = checked(Sound, tiny_model, rollout={"max_turn_tokens": 200}).findings
    assert (budget.check, budget.fails) == ("budget", False)


def test_a_template_that_changes_the_history_shows_as_rows(tiny_model, tmp_path):
    counting = "{{ messages | length }}" + (tiny_model / "chat_template.jinja").read_text()
    (tmp_path / "counting.jinja").write_text(counting)
    report = checked(Sound, tiny_model, model={"chat_template": str(tmp_path / "counting.jinja")})
    assert [finding.check for finding in report.findings] == ["rows"]


def test_an_agent_that_cannot_take_the_tools_fails(tiny_model):
    for agent, problem in {"chat": "offers tools", "tool_calling": "ignores tools"}.items():
        with pytest.raises(AssertionError, match=f"FAILED  agent: .*{problem}"):
            agentrl.check_env(f"{PLUGINS}:Adder", tokenizer=tiny_model, agent={"id": agent})


@pytest.mark.parametrize("name", ["wordle", "math", "search", "gym"])
def test_shipped_environments_pass(name):
    agentrl.check_env(name)


def test_task_rows_reach_the_environment(tmp_path):
    tasks = write_lines(tmp_path / "tasks.jsonl", [{"win": True, "fail": True}])
    with pytest.raises(AssertionError, match="reset raised RuntimeError: told to fail"):
        agentrl.check_env(f"{PLUGINS}:AsTold", tasks={"train": tasks})


class Divides(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        number = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
        tools = [
            {"name": "div", "parameters": {"properties": {"n": number, "free": True}}},
            {"name": "bare", "parameters": None},
        ]
        return "Divide.", {"tools": [{"type": "function", "function": tool} for tool in tools]}

    def step(self, action):
        zero = any(call.arguments.get("n") == 0 for call in action.tool_calls)
        return "Done.", 1 / (not zero), True, False, {}


class AlwaysRaises(Divides):
    def step(self, action):
        raise ValueError("never works")


def test_optional_arguments_are_tried_at_their_extremes():
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        agentrl.check_env(Divides)


def test_skipping_a_check_does_not_pass_what_could_not_be_checked():
    with pytest.raises(AssertionError, match="never works"):
        agentrl.check_env(AlwaysRaises, skip=["actions", "contract"])


def test_a_check_can_be_skipped_and_bad_input_is_refused():
    agentrl.check_env(Unseeded, skip=["seeding"])
    for arguments, message in [
        ({"skip": ["seed"]}, "Did you mean 'seeding'"),
        ({"tokenizer": "./nowhere"}, "there is no folder ./nowhere"),
        ({"env": {"options": {"tries": 1}}}, "Sound has no such option"),
    ]:
        with pytest.raises(agentrl.InputError, match=message):
            agentrl.check_env(Sound, **arguments)
    with pytest.raises(agentrl.InputError, match="Pass the class Sound"):
        agentrl.check_env(Sound())


def test_the_command_exits_with_1_on_a_failure_and_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "agentrl", "check-env"]
    result = subprocess.run(
        [*command, "plugins.py:Broken"], cwd=PLUGINS.parent, capture_output=True, text=True
    )
    assert result.returncode == 1 and "the simulator is down (plugins.py, line" in result.stdout
    assert " gymnasium\n" in result.stderr and " torch\n" not in result.stderr


def test_a_context_past_the_models_window_fails(tiny_model):
    (budget,) = checked(Sound, tiny_model, rollout={"max_context": 768}).findings
    assert (budget.check, budget.fails) == ("budget", True) and "512 or less" in budget.fix


def test_instances_need_not_be_isolated_where_one_plays_at_a_time():
    (report,) = run_checks(SharesItsSecret, {"rollout.concurrency": 1}, None, ())
    assert "skipped isolation" in str(report) and not report.failed
