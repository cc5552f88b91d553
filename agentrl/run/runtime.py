"""The model and all that stands on it, put together as a recipe says."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from agentrl.config.playing import DEFAULT_CONTEXT, RolloutConfig
from agentrl.config.schema import Recipe
from agentrl.engines.protocol import Engine, Sampling
from agentrl.env.tasks.held_out import QUESTION_COLUMNS
from agentrl.episode import Episode
from agentrl.errors import InputError
from agentrl.metrics.terminal import Display
from agentrl.model.devices.compute import ComputeThread
from agentrl.model.families.check import open_checked_family
from agentrl.model.hf.files import open_model, window
from agentrl.model.hf.hub import refuse_adapters
from agentrl.rollout.conversations import (
    OpenConversation,
    TokenConversation,
    TokenSetup,
    check_agent,
)
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.policies import ModelPolicy, Policy
from agentrl.run.evaluation import play_evaluation
from agentrl.run.launcher import Launcher
from agentrl.run.setup.fixed_players import loaded
from agentrl.run.setup.run_setup import RunSetup
from agentrl.textfiles import valid_unicode
from agentrl.trainer.rank import LocalTrainerGroup, TrainerGroup

T = TypeVar("T")

_log = logging.getLogger(__name__)

_WATCH_SECONDS = 5


@asynccontextmanager
async def open_runtime(setup: RunSetup, display: Display) -> AsyncIterator["Runtime"]:
    async with AsyncExitStack() as stack:
        compute = stack.enter_context(ComputeThread())
        runtime = await compute.run(Runtime, setup, compute, display)
        await stack.enter_async_context(loaded(setup.local_models, compute))
        launcher = Launcher(setup, runtime.files, runtime.chat, runtime.max_context, compute, stack)
        runtime.trainers, runtime.engine = await launcher.start()
        runtime.gap_limit = setup.recipe.engine.gap_limit(launcher.bf16)
        if runtime.trainers is None and runtime.engine is not None:
            await runtime.engine.publish(0)
        yield runtime


class Runtime:
    trainers: TrainerGroup | None
    engine: Engine | None
    gap_limit: float

    def __init__(self, setup: RunSetup, compute: ComputeThread, display: Display) -> None:
        self.setup, self.compute, self.display = setup, compute, display
        recipe = setup.recipe
        display.phase("Loading")
        display.say(f"Loading {recipe.model.path}")
        open_checked_family(
            recipe.model, None if setup.command == "eval" else recipe.trainer.parallel
        )
        self.files = files = open_model(recipe.model)
        if setup.is_new:
            refuse_adapters(files.folder)
        self.max_context = max_context(recipe, files.config)
        options = recipe.model.template_options
        self.chat = ChatFormat(files.tokenizer, files.eos_ids, options, self.max_context)
        self._count_long_prompts()
        for member in setup.members.values() if setup.is_new else ():
            check_agent(member.make_agent(), member.recipe.agent, self.chat)

    @property
    def capacity(self) -> int | None:
        return None if self.engine is None else self.engine.capacity

    @property
    def concurrency(self) -> int:
        return self.setup.recipe.rollout.in_play(self.capacity)

    async def watching_ranks(self, playing: Awaitable[T]) -> T:
        """Episodes can take long, and a rank that is lost meanwhile ends the run at once."""
        if self.trainers is None or isinstance(self.trainers, LocalTrainerGroup):
            return await playing
        task = asyncio.ensure_future(playing)
        try:
            while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
                await asyncio.to_thread(self.trainers.check)
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])

    def conversations(
        self, rollout: RolloutConfig, policy: Policy | None = None
    ) -> OpenConversation:
        """Unless another policy is given, the model plays."""
        policy = policy or self.model_policy(rollout)
        return partial(TokenConversation, TokenSetup(self.chat, policy, rollout, self.max_context))

    def model_policy(self, rollout: RolloutConfig, trains: bool = False) -> Policy:
        assert self.engine is not None
        sampling = replace(Sampling.of(rollout), stop_ids=self.chat.stop_ids)
        corrects = trains and self.setup.recipe.loss.engine_correction != "none"
        replays = trains and self.setup.recipe.trainer.replay_routing
        return ModelPolicy(self.engine, sampling, corrects and not sampling.is_plain, replays)

    async def evaluate(self, step: int) -> list[Episode]:
        playing = play_evaluation(self.setup, self.conversations, self.display, step, self.capacity)
        return await self.watching_ranks(playing)

    def _count_long_prompts(self) -> None:
        """By the question alone, so the environment and the agent may still add to it."""
        tables = filter(None, self.setup.training_rows.values())
        evaluated = (task.row for task in self.setup.eval_tasks if task.row is not None)
        rows = chain(evaluated, *(table.distinct() for table in tables))
        texts = ("".join(_prompt_text(row.get(part)) for part in QUESTION_COLUMNS) for row in rows)
        # A token is at least a byte, so most prompts need no tokenizing.
        suspects = (text for text in texts if len(text.encode()) >= self.max_context)
        if count := sum(map(self.chat.fills_the_context, suspects)):
            is_default = self.setup.recipe.rollout.max_context is None
            if self.setup.is_new and is_default and self.max_context < window(self.files.config):
                raise InputError(
                    f"{count} tasks have a prompt that fills the default context of "
                    f"{self.max_context} tokens. Set rollout.max_context: the model's window is "
                    f"{window(self.files.config)}."
                )
            _log.warning(
                "%d distinct tasks have a prompt that fills rollout.max_context (%d). "
                "Their episodes will fail as prompt_too_long.",
                count,
                self.max_context,
            )


def _prompt_text(prompt: object) -> str:
    if isinstance(prompt, list):
        prompt = "".join(str(m.get("content", "")) for m in prompt if isinstance(m, dict))
    return valid_unicode(prompt) if isinstance(prompt, str) else ""


def max_context(recipe: Recipe, config: Any) -> int:
    """`config` is the model's."""
    tokens = recipe.rollout.max_context or min(window(config), DEFAULT_CONTEXT)
    if tokens > window(config):
        raise InputError(
            f"rollout.max_context: {tokens} is past the model's {window(config)} tokens."
        )
    if (recipe.engine.cache_tokens or tokens) < tokens:
        raise InputError(
            f"engine.cache_tokens must hold one rollout.max_context ({tokens} tokens)."
        )
    return tokens
