"""TRL's side: `GRPOTrainer` with its stock generation.

Arguments: workload, model, steps, output, the episodes in a micro-batch, and `trial` to make the
replies up, where only the training is timed. AgentRL lends only the environment and the chat's
ids, so that both sides see the same tokens.
"""

import random
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoConfig, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from agentrl import Message
from agentrl.config.training import ModelConfig
from agentrl.model.hf.files import open_tokenizer
from agentrl.model.hf.hub import locate_model
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.transcript import Transcript
from benchmarks.against_trl.workloads import LEARNING_RATE, WORKLOADS, Measured, Workload
from benchmarks.machine import peak_bytes


@dataclass
class _Play:
    env: Any
    transcript: Transcript
    observation: str
    ids: list[int] = field(default_factory=list)
    is_sampled: list[int] = field(default_factory=list)
    reward: float = 0.0


class _Bench(TrainerCallback):
    def __init__(self, work: Workload, chat: ChatFormat, output: Path, is_trial: bool) -> None:
        self._work, self._chat, self._output, self._is_trial = work, chat, output, is_trial
        self._random = random.Random(0)
        self._last = time.perf_counter()

    def rollout(self, seeds: list[str], trainer: Any) -> dict[str, Any]:
        started, self._prefilled, plays = time.perf_counter(), 0, []
        for seed in seeds:
            env = self._work.env(self._work.turns)
            plays.append(
                _Play(env, Transcript(self._chat, True), str(env.reset(seed=int(seed))[0]))
            )
        for _ in range(self._work.turns):
            for play in plays:
                play.transcript.messages.append(Message("user", play.observation))
            contexts = [play.transcript.context() for play in plays]
            self._prefilled += sum(len(context.ids) for context in contexts)
            replies = self._replies([context.ids for context in contexts], trainer)
            for play, context, reply in zip(plays, contexts, replies, strict=True):
                play.is_sampled += [0] * (len(context.ids) - len(play.ids)) + [1] * len(reply)
                play.ids = context.ids + reply
                answer = play.transcript.add_reply(context, reply).answer
                play.observation, reward, *_ = play.env.step(answer)
                play.reward += reward
        self._plays, self._sampling = plays, time.perf_counter() - started
        prompts = [(play, play.is_sampled.index(1)) for play in plays]
        return {
            "prompt_ids": [play.ids[:length] for play, length in prompts],
            "completion_ids": [play.ids[length:] for play, length in prompts],
            "env_mask": [play.is_sampled[length:] for play, length in prompts],
            "logprobs": None,
            "earned": [play.reward for play in plays],
        }

    def _replies(self, contexts: list[list[int]], trainer: Any) -> list[list[int]]:
        if self._is_trial:
            return [self._random.choices(ids, k=self._work.reply_tokens) for ids in contexts]
        return list(trainer._generate_single_turn(contexts, None, {}, 1)[0])

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "grad_norm" not in kwargs["logs"]:
            return
        before, self._last = self._last, time.perf_counter()
        sampled = sum(sum(play.is_sampled) for play in self._plays)
        Measured(
            seconds=self._last - before,
            sampling_seconds=self._sampling,
            prefilled_tokens=self._prefilled,
            sampled_tokens=sampled,
            forward_tokens=sum(len(play.ids) for play in self._plays),
            trained_tokens=sampled,
            grad_norm=float(kwargs["logs"]["grad_norm"]),
            peak_bytes=peak_bytes(),
        ).append_to(self._output)


def _earned(earned: list[float], **_: Any) -> list[float]:
    return earned


def main(name: str, model: str, steps: int, output: Path, micro_batch: int, is_trial: bool) -> None:
    work, folder = WORKLOADS[name], locate_model(named := ModelConfig(path=model))
    config = AutoConfig.from_pretrained(folder)
    tokenizer, eos_ids = open_tokenizer("--model", folder, named, config)
    bench = _Bench(work, ChatFormat(tokenizer, eos_ids, {}), output, is_trial)
    never_sampled = config.vocab_size
    config = GRPOConfig(
        output_dir=str(output.with_suffix("")),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        num_generations=work.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.episodes // micro_batch,
        max_completion_length=work.reply_tokens,
        generation_kwargs={"eos_token_id": never_sampled},
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        str(folder),
        reward_funcs=_earned,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": list(map(str, range(steps * work.tasks)))}),
        rollout_func=bench.rollout,
        callbacks=[bench],
    )
    trainer.eos_token_ids = [never_sampled]
    trainer.train()


if __name__ == "__main__":
    name, model, steps, output, size, *trial = sys.argv[1:]
    main(name, model, int(steps), Path(output), int(size), bool(trial))
