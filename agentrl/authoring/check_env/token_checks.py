"""The checks that need a tokenizer. They put a trace through the real AgentLoop."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from transformers import AutoConfig

from agentrl.authoring.check_env.findings import Check, Finding
from agentrl.authoring.env_setup import EnvSetup
from agentrl.authoring.traces import Trace
from agentrl.config.playing import DEFAULT_CONTEXT
from agentrl.config.schema import Recipe
from agentrl.engines.protocol import Completion
from agentrl.episode import Action, Ending, Episode
from agentrl.errors import InputError
from agentrl.model.hf.files import open_tokenizer, tokenizer_folder, window
from agentrl.rollout.conversations import TokenConversation, TokenSetup
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.loop import AgentLoop
from agentrl.rollout.policies import TurnRequest

_SHORTEN = "Shorten the observations and tool schemas, or raise rollout.max_context."


@dataclass
class _Script:
    """A policy that repeats the actions of a play."""

    chat: ChatFormat
    actions: Sequence[Action]
    lengths: list[int] = field(default_factory=list)
    """Of the replies, before they were cut."""

    async def reply(self, turn: TurnRequest) -> Completion:
        action = self.actions[min(len(self.lengths), len(self.actions) - 1)]
        ids = self.chat.written_reply(turn.agent.spell(action), turn.context)
        if turn.env is not None:  # otherwise the agent asked, and any text will do
            self.lengths.append(len(ids))
        cut = len(ids) > turn.max_tokens
        return Completion(ids[: turn.max_tokens], [], "length" if cut else "stop", [])


class TokenChecks:
    def __init__(self, path: str, recipe: Recipe) -> None:
        model, config = recipe.model.model_copy(update={"path": path}), None
        try:
            folder = tokenizer_folder(model)
        except InputError as error:
            raise InputError(str(error).replace("model.path", "--tokenizer", 1)) from error
        self._model_window: int | None = None
        with suppress(OSError, ValueError, AttributeError):  # a tokenizer may come alone
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._model_window = window(config)
        tokenizer, eos_ids = open_tokenizer("--tokenizer", folder, model, config)
        usual = min(DEFAULT_CONTEXT, self._model_window or DEFAULT_CONTEXT)
        self._window = recipe.rollout.max_context or usual
        self._chat = ChatFormat(tokenizer, eos_ids, model.template_options, self._window)
        self._limits = recipe.rollout

    async def findings(self, setup: EnvSetup, trace: Trace) -> list[Finding]:
        if self._model_window is not None and self._window > self._model_window:
            problem = f"rollout.max_context ({self._window}) is past the model's window."
            return [Finding(Check.BUDGET, problem, f"Set it to {self._model_window} or less.")]
        script = _Script(self._chat, trace.actions)
        tokens = TokenSetup(self._chat, script, self._limits, self._window)
        loop = AgentLoop(
            setup.env,
            setup.pool,
            setup.make_agent,
            partial(TokenConversation, tokens),
            self._limits,
        )
        episode = await loop.play(trace.task, index=0, step=0)
        if episode.ending is Ending.PROMPT_TOO_LONG:
            return [Finding(Check.BUDGET, f"{episode.error}.", _SHORTEN)]
        if episode.ending is Ending.AGENT_ERROR:
            fix = "Choose an agent.id and a model.chat_template that suit these messages."
            return [Finding(Check.AGENT, str(episode.error), fix)]
        return [*self._budget(episode, script, trace.by_teacher), *_rows(episode)]

    def _budget(self, episode: Episode, script: _Script, by_teacher: bool) -> Iterator[Finding]:
        turns, most = episode.turns, self._limits.max_turn_tokens
        limit = f"rollout.max_context ({self._window})"
        if by_teacher and max(script.lengths, default=0) > most:
            yield Finding(
                Check.BUDGET,
                f"A reply of the teacher has {max(script.lengths)} tokens, past "
                f"rollout.max_turn_tokens ({most}).",
                "Raise rollout.max_turn_tokens, or ask for shorter replies.",
            )
        if episode.ending is Ending.CONTEXT_FULL:
            whose = "The teacher's episode" if by_teacher else "An episode"
            problem = f"{whose} fills {limit} after turn {len(turns)}."
            yield Finding(Check.BUDGET, problem, _SHORTEN, fails=by_teacher)
        elif turns:
            unused = sum(most - len(turn.sampled_ids) for turn in turns)
            longest = turns[-1].context_length + len(turns[-1].sampled_ids) + unused
            if longest > self._window:
                yield Finding(
                    Check.BUDGET,
                    f"With replies of rollout.max_turn_tokens ({most}), an episode of "
                    f"{len(turns)} turns would take {longest} tokens, past {limit}.",
                    "Raise rollout.max_context or lower rollout.max_turn_tokens. Otherwise "
                    "wordy episodes end as context_full.",
                    fails=False,
                )


def _rows(episode: Episode) -> Iterator[Finding]:
    if (rows := sum(turn.opens_row for turn in episode.turns)) > 1:
        yield Finding(
            Check.ROWS,
            f"An episode of {len(episode.turns)} turns takes {rows} rows, because the agent or the "
            "chat template changes the history. It trains correctly, but more slowly.",
            "Unless that is meant, leave keep_reasoning on and keep_observations unset, and use "
            "a model.chat_template that only appends.",
            fails=False,
        )
