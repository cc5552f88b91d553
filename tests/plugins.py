"""Environments and agents that tests name as a user would, as `plugins.py:Class`."""

import asyncio
import os
import random
import signal
import sys

import agentrl


class Vowels(agentrl.Env):
    """Pays for vowels and for length, over two or three turns."""

    def __init__(self, scale=1.0, api_key=None):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(2, 4))
        return f"Say vowels. {options['task'] or seed % 100}", {}

    def step(self, action):
        self.left -= 1
        vowels = sum(letter in "aeiou" for letter in action.lower())
        reward = self.scale * (vowels + len(action) / 100)
        return f"Got {vowels}.", reward, self.left == 0, False, {"success": vowels > 0}

    def demonstrate(self, skill, rng):
        return "aeio" if rng.random() < skill else "xyz"


class AsyncVowels(Vowels):
    async def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options=options)

    async def step(self, action):
        for _ in action:
            await asyncio.sleep(0)
        return super().step(action)

    async def close(self):
        await asyncio.sleep(0)


class Signalled(Vowels):
    """Sends its own process $SIGNAL on reaching the training task $AT_TASK."""

    seen = set()  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        if options["split"] == "train" and seed not in self.seen:
            self.seen.add(seed)
            if str(len(self.seen)) == os.environ.get("AT_TASK"):
                os.kill(os.getpid(), signal.Signals[os.environ["SIGNAL"]])
        return super().reset(seed=seed, options=options)


class SometimesFlat(Vowels):
    def reset(self, *, seed=None, options=None):
        self.scale = seed % 2
        return super().reset(seed=seed, options=options)


class Broken(Vowels):
    def __init__(self, splits=("train", "eval")):
        super().__init__()
        self.splits = splits

    def reset(self, *, seed=None, options=None):
        if options["split"] in self.splits:
            raise ConnectionError("the simulator is down")
        return super().reset(seed=seed, options=options)


class Flaky(Vowels):
    """One episode in twenty fails, in one of five ways."""

    async def step(self, action):
        if not hasattr(self, "fault"):
            self.fault = random.Random(f"{self.np_random.random()} {action}").randrange(100)
        match self.fault:
            case 0:
                raise ConnectionError("the simulator is down")
            case 1:
                return "Oops.", float("nan"), True, False, {}
            case 2:
                return "Oops.", 0, True, {}
            case 3:
                await asyncio.Event().wait()
            case 4 if "worker_main" in sys.argv[0]:
                os._exit(7)
            case 4:
                return None, 0, True, False, {}
        return super().step(action)


class Crowded(Vowels):
    """No episode may start before all have arrived."""

    barrier = None

    def __init__(self, crowd):
        super().__init__()
        Crowded.barrier = Crowded.barrier or asyncio.Barrier(crowd)

    async def reset(self, *, seed=None, options=None):
        await self.barrier.wait()
        return super().reset(seed=seed, options=options)


class Indiscreet(Vowels):
    """Fails on some tasks, quoting every secret that it has."""

    def __init__(self, **secrets):
        super().__init__()
        self.secrets = [*secrets.values(), os.environ.get("SEARCH_API_KEY")]

    def reset(self, *, seed=None, options=None):
        if seed % 2:
            raise PermissionError(f"refused: {self.secrets}")
        return super().reset(seed=seed, options=options)


class Discreet(Vowels):
    def __init__(self, **secrets):
        super().__init__()


class AsTold(agentrl.Env):
    """Does what its task says."""

    def reset(self, *, seed=None, options=None):
        self.task = options["task"]
        if self.task.get("fail"):
            raise RuntimeError("told to fail")
        return "Go.", {}

    def step(self, action):
        info = {"success": self.task["win"], "metrics": self.task.get("metrics", {})}
        return "Done.", float(self.task["win"]), True, False, info


class Forgetful(agentrl.Agent):
    """Blanks all observations but the first and the last."""

    def rewrite(self, history):
        blank = agentrl.Message("user", "(gone)")
        middle = [blank if m.role == "user" else m for m in history[1:-1]]
        return [history[0], *middle, history[-1]] if middle else None


class Adder(agentrl.Env):
    """Wants the sum of two numbers, and has a tool for it."""

    def __init__(self):
        self.toolbox, self.ran = agentrl.Toolbox([self.add]), []

    @agentrl.tool
    def add(self, a: int, b: int = 0) -> int:
        """Add two numbers. Never write <|im_end|>.

        Args:
            a: The first.
        """
        self.ran.append((a, b))
        return a + b

    def reset(self, *, seed=None, options=None):
        return "What is 2 + 3?", {"tools": self.toolbox.schemas}

    async def step(self, action):
        if action.tool_calls:
            results = await self.toolbox.run(action.tool_calls)
            return results, -0.1 * sum(result.failed for result in results), False, False, {}
        return "Done.", float(action == "5"), True, False, {"success": action == "5"}

    def demonstrate(self, skill, rng):
        if self.ran:
            return "5" if rng.random() < skill else "6"
        return agentrl.Action("", [agentrl.ToolCall("1", "add", {"a": 2, "b": 3})])


def squared_ratio_loss(tokens, weight=1.0):
    spread = tokens.ratio - tokens.sequence_log_ratio.exp()
    return -tokens.advantages * tokens.ratio + weight * spread**2


def mean_loss(tokens):
    return -(tokens.advantages * tokens.logprobs).mean()


class Spelling(Vowels):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options=options)[0], {"gold_reply": "aeiou"}


class Counted(Vowels):
    """Four turns, which can be restored. `noisy` makes it unlike itself when it is replayed."""

    steps = 0

    def __init__(self, hooks=False, noisy=False):
        self.hooks, self.noisy = hooks, noisy

    def reset(self, *, seed=None, options=None):
        self.said = []
        return f"Count {seed % 10}.", {}

    def step(self, action):
        type(self).steps += 1
        self.said.append(len(action))
        noise = f" {random.SystemRandom().random():.9f}" * self.noisy
        return f"{sum(self.said)}{noise}", len(action) / 10, len(self.said) == 4, False, {}

    def snapshot(self):
        return self.said if self.hooks else None

    def restore(self, snapshot):
        self.said = snapshot


def whole_episode_loss(tokens):
    """No sum of one term for each token, so that a part of an episode gives another gradient."""
    of_episode = tokens.sum(tokens.logprobs, over="episode") / 10
    of_turn = tokens.mean(tokens.entropy * (tokens.ids % 2), over="turn")
    return tokens.advantages * of_episode.sin() * tokens.ratio + of_turn * of_episode
