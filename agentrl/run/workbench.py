"""The model and all that stands on it, put together as a recipe says."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain

from agentrl.config.playing import RolloutConfig
from agentrl.config.schema import Recipe
from agentrl.engines.batcher import cache_bytes_per_token
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.engines.protocol import Engine, Sampling
from agentrl.env.outcomes import valid_unicode
from agentrl.episode import Episode
from agentrl.errors import InputError
from agentrl.model.compute import ComputeThread
from agentrl.model.decoder import Decoder
from agentrl.model.files import ModelFiles, open_model
from agentrl.rollout.chat_format import ChatFormat
from agentrl.rollout.conversations import OpenConversation, TokenConversation, TokenSetup
from agentrl.rollout.players import ModelPlayer, Player
from agentrl.run.display import Display
from agentrl.run.evaluation import play_evaluation
from agentrl.run.plan import Plan
from agentrl.trainer.trainer import Trainer

_log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 4096
_DEFAULT_CACHE_BYTES = 2**30
_DEFAULT_CACHE_TOKENS = 2**18


@asynccontextmanager
async def open_workbench(plan: Plan, display: Display) -> AsyncIterator["Workbench"]:
    with ComputeThread() as compute:
        yield await compute.run(Workbench, plan, compute, display)


class Workbench:
    """Build it on the compute thread."""

    def __init__(self, plan: Plan, compute: ComputeThread, display: Display) -> None:
        self.plan, self.compute, self.display = plan, compute, display
        recipe = plan.recipe
        display.phase("Loading")
        display.say(f"Loading {recipe.model.path}")
        self.files = files = open_model(recipe.model)
        self.chat = ChatFormat(files.tokenizer, files.eos_ids, recipe.model.template_options)
        self.max_context = _max_context(recipe, files)
        self.model = self._load_model(recipe.trainer.activation_checkpointing)
        fitting = _DEFAULT_CACHE_BYTES // cache_bytes_per_token(self.model)
        default_cache = max(self.max_context, min(fitting, _DEFAULT_CACHE_TOKENS))
        self.engine: Engine = EmbeddedEngine(
            self.model,
            self.chat.decode,
            compute,
            self.max_context,
            recipe.engine.cache_tokens or default_cache,
        )
        self._count_long_prompts()

    def make_trainer(self) -> Trainer:
        recipe = self.plan.recipe
        if self.plan.command == "sft":
            return Trainer(self.model, recipe.trainer, loss=None)
        reference = self._load_model(checkpointing=False) if recipe.loss.kl else None
        return Trainer(
            self.model, recipe.trainer, recipe.loss, recipe.rollout.temperature, reference
        )

    def conversations(
        self, rollout: RolloutConfig, player: Player | None = None
    ) -> OpenConversation:
        """Unless another player is given, the model plays."""
        sampling = Sampling(
            temperature=rollout.temperature,
            top_k=rollout.top_k,
            top_p=rollout.top_p,
            min_p=rollout.min_p,
            repetition_penalty=rollout.repetition_penalty,
            stop_ids=self.chat.stop_ids,
        )
        player = player or ModelPlayer(self.engine, sampling)
        return partial(TokenConversation, TokenSetup(self.chat, player, rollout, self.max_context))

    async def evaluate(self, step: int) -> list[Episode]:
        return await play_evaluation(self.plan, self.conversations, self.display, step)

    def _count_long_prompts(self) -> None:
        """By the `prompt` column alone, so the environment and the agent may still add to them."""
        plan = self.plan
        held_out = (task.row or {} for task in plan.eval_tasks if plan.recipe.tasks.eval)
        rows = chain(plan.task_rows.distinct() if plan.task_rows else (), held_out)
        texts = (_prompt_text(row.get("prompt")) for row in rows)
        # A token is at least a byte, so most prompts need no tokenizing.
        suspects = (text for text in texts if len(text.encode()) >= self.max_context)
        if count := sum(len(self.chat.encode_text(text)) >= self.max_context for text in suspects):
            _log.warning(
                "%d distinct tasks have a prompt that fills rollout.max_context (%d). "
                "Their episodes will fail as prompt_too_long.",
                count,
                self.max_context,
            )

    def _load_model(self, checkpointing: bool) -> Decoder:
        bf16 = self.plan.recipe.trainer.precision == "bf16"
        return Decoder(self.files, self.max_context, bf16, checkpointing)


def _prompt_text(prompt: object) -> str:
    if isinstance(prompt, list):
        prompt = "".join(str(m.get("content", "")) for m in prompt if isinstance(m, dict))
    return valid_unicode(prompt) if isinstance(prompt, str) else ""


def _max_context(recipe: Recipe, files: ModelFiles) -> int:
    tokens = recipe.rollout.max_context or min(files.window, _DEFAULT_CONTEXT)
    if tokens > files.window:
        raise InputError(
            f"rollout.max_context: {tokens} is past the model's {files.window} tokens."
        )
    if (recipe.engine.cache_tokens or tokens) < tokens:
        raise InputError(
            f"engine.cache_tokens must hold one rollout.max_context ({tokens} tokens)."
        )
    return tokens
