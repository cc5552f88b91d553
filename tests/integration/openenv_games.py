"""Environments written for OpenEnv alone. This runs in OpenEnv's own Python.

`POST /oracle/NAME` plays the given actions with the package's own client.
"""

import itertools
import random
from typing import Literal

from fastapi import FastAPI, Request
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)
from openenv.core.generic_client import GenericEnvClient
from pydantic import Field

STEPS = itertools.count()


class Move(Action):
    direction: Literal["left", "right"]
    steps: int = Field(ge=1, le=3)


class Place(Observation):
    position: int
    hint: str


class Word(Action):
    word: str


class Said(Observation):
    text: str


class Base:
    SUPPORTS_CONCURRENT_SESSIONS = True

    @property
    def state(self):
        return State()


class Walk(Base, Environment):
    def reset(self, seed=None, start=0):
        self.position, self.goal = start, random.Random(seed).choice([-4, -3, 3, 4])
        return self.look(None)

    def step(self, action):
        self.position += action.steps * (1 if action.direction == "right" else -1)
        return self.look(True if self.position == self.goal else -0.125 * action.steps)

    def look(self, reward):
        hint = "right" if self.goal > self.position else "left"
        fields = {"position": self.position, "hint": hint, "metadata": {"goal": self.goal}}
        return Place(**fields, reward=reward, done=reward is True)


class Spell(Base, Environment):
    def reset(self, seed=None, fault=None):
        self.fault, self.digit = fault, str(random.Random(seed).randrange(10))
        return Said(text=f"Say {self.digit}.")

    def step(self, action):
        if self.fault == "raise":
            int(action.word)
        if self.fault == "once" and next(STEPS) == 0:
            raise OSError("the disk is full")
        text = None if self.fault == "observation" else "Over."
        return Said(text=text, reward=float(action.word == self.digit), done=True)


class Adder(Base, MCPEnvironment):
    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(amount: int) -> str:
            """Add to the total."""
            self.total += amount
            return f"The total is {self.total}."

        super().__init__(tools)

    def reset(self, seed=None):
        self.total = 0
        return Observation()

    async def step_async(self, action):
        seen = await super().step_async(action)
        seen.reward, seen.done = self.total / 8, self.total >= 8
        return seen

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = FastAPI()
app.mount("/walk", create_app(Walk, Move, Place, max_concurrent_envs=64))
app.mount("/spell", create_app(Spell, Word, Said, max_concurrent_envs=64))
app.mount("/single", create_app(Spell, Word, Said, max_concurrent_envs=1))
app.mount("/adder", create_app(Adder, CallToolAction, CallToolObservation, max_concurrent_envs=8))


@app.post("/oracle/{name}")
async def oracle(name: str, request: Request):
    given, results = await request.json(), []
    async with GenericEnvClient(base_url=f"{request.base_url}{name}") as client:
        await client.reset(seed=given["seed"])
        for action in given["actions"]:
            result = await client.step(action)
            results.append([result.reward or 0, result.done])
    return results
