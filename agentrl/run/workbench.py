"""The model and all that stands on it, put together as a recipe says."""

from dataclasses import replace

from agentrl.config.schema import Recipe
from agentrl.engines.batcher import cache_bytes_per_token
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.engines.protocol import Engine, Sampling
from agentrl.episode import Episode
from agentrl.errors import InputError, RunError
from agentrl.model.compute import ComputeThread
from agentrl.model.decoder import Decoder
from agentrl.model.files import ModelFiles, open_model
from agentrl.rollout.chat_format import ChatFormat
from agentrl.rollout.loop import AgentLoop
from agentrl.rollout.players import ModelPlayer, Player
from agentrl.run.display import Display
from agentrl.run.plan import Plan
from agentrl.run.statistics import failure_causes
from agentrl.trainer.trainer import Trainer

_DEFAULT_CONTEXT = 4096
_DEFAULT_CACHE_BYTES = 2**30
_DEFAULT_CACHE_TOKENS = 2**18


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
        rollout = recipe.rollout
        self.sampling = Sampling(
            temperature=rollout.temperature,
            top_k=rollout.top_k,
            top_p=rollout.top_p,
            min_p=rollout.min_p,
            repetition_penalty=rollout.repetition_penalty,
            stop_ids=self.chat.stop_ids,
        )

    def make_trainer(self) -> Trainer:
        recipe = self.plan.recipe
        if self.plan.command == "sft":
            return Trainer(self.model, recipe.trainer, loss=None)
        reference = self._load_model(checkpointing=False) if recipe.loss.kl else None
        return Trainer(
            self.model, recipe.trainer, recipe.loss, self.sampling.temperature, reference
        )

    def agent_loop(self, player: Player) -> AgentLoop:
        plan, recipe = self.plan, self.plan.recipe
        assert recipe.env is not None and plan.host is not None
        return AgentLoop(
            recipe.env,
            plan.host,
            plan.make_agent,
            self.chat,
            player,
            recipe.rollout,
            self.max_context,
            self.display.advance,
        )

    async def evaluate(self, step: int) -> list[Episode]:
        sampling, temperature = self.sampling, self.plan.recipe.eval.temperature
        if temperature is not None:
            sampling = replace(sampling, temperature=temperature)
        self.display.phase("Evaluating", len(self.plan.eval_tasks))
        loop = self.agent_loop(ModelPlayer(self.engine, sampling))
        episodes = [group[0] for group in await loop.play_groups(self.plan.eval_tasks, 1, step)]
        if all(episode.failed for episode in episodes):
            raise RunError(f"Every evaluation episode failed:\n{failure_causes(episodes)}")
        if causes := failure_causes(episodes):
            self.display.say(f"Some evaluation episodes failed:\n{causes}", "yellow")
        return episodes

    def _load_model(self, checkpointing: bool) -> Decoder:
        bf16 = self.plan.recipe.trainer.precision == "bf16"
        return Decoder(self.files, self.max_context, bf16, checkpointing)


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
