"""Environments whose values can be computed exactly, and some that do not replay."""

import itertools

import agentrl


class Stakes(agentrl.Env):
    """The first reply sets the stake. The second wins it, if it is ASCII."""

    resets = itertools.count()

    def __init__(self, drifts=None, api_key=None):
        assert api_key in (None, "right")
        self.drifts = drifts

    def reset(self, *, seed=None, options=None):
        self.stake, count = None, next(self.resets)
        self.bonus = count if self.drifts == "reward" else 0
        return f"Go {count}." if self.drifts == "observation" else "Go.", {}

    def step(self, action):
        if self.stake is None:
            self.stake = 3.0 if action.isascii() else 1.0
            return "Again.", 0.0, False, False, {}
        return "Done.", self.stake * action.isascii() + self.bonus, True, False, {}


class Picky(Stakes):
    def step(self, action):
        if self.stake is not None and not action.isascii():
            raise agentrl.ActionError("That is not ASCII.")
        return super().step(action)


class Restless(agentrl.Agent):
    """Never opens the same way twice."""

    def start(self, observation, info, task):
        return [agentrl.Message("user", f"{observation} {next(Stakes.resets)}")]
