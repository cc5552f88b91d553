"""Small models, transformers as the oracle, and an AgentLoop with scripted replies."""

import asyncio
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from agentrl_agents.chat import ChatAgent
from families import SMALL
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Regex
from tokenizers.pre_tokenizers import Sequence, Split
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import agentrl
from agentrl.cli import app
from agentrl.config.playing import EnvConfig, RolloutConfig
from agentrl.config.training import KernelsConfig, ModelConfig
from agentrl.engines.protocol import Completion, Sampling
from agentrl.env.pools import make_pool
from agentrl.env.tasks.source import Task
from agentrl.episode import Action, Episode, Turn, VersionSpan
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.hf.files import open_model
from agentrl.model.kernels.selection import kernels_for
from agentrl.rollout.conversations import TokenConversation, TokenSetup
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.groups import independently
from agentrl.rollout.loop import AgentLoop
from agentrl.rollout.policies import ModelPolicy
from agentrl.rollout.scheduler import Scheduler
from agentrl.trainer.packing import expand, plan_trees
from agentrl.trainer.rows import mini_batch

PLUGINS = Path(__file__).with_name("plugins.py")
MOE = {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TIMED = ("time/", "seconds", "trainer/mfu", "trainer/tflops")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDS_A_SANDBOX = pytest.mark.skipif(not shutil.which("bwrap"), reason="it needs bubblewrap")


def write_model(folder, tokenizer_from, model_type="qwen3", shard_size="1GB", **fields):
    """A random model with no default left in it: norms and biases are random too."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL | fields))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tokenizer_from / name, folder)
    return folder


def load_decoder(folder, max_context=256, **options):
    options.setdefault("kernels", kernels_for("cpu", options.get("bf16", False), KernelsConfig()))
    return Decoder(open_model(ModelConfig(path=str(folder))), Build(max_context, **options))


def micro_batches(groups, tokens, share=True):
    return list(map(expand, plan_trees(mini_batch(groups, None).rows, tokens, share)))


def load_oracle(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def oracle_distributions(oracle, context, sampled, temperature=1.0):
    logits = oracle(torch.tensor([[*context, *sampled]])).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def oracle_logprobs(oracle, context, sampled, temperature=1.0):
    return oracle_distributions(oracle, context, sampled, temperature)[range(len(sampled)), sampled]


def assert_relatively_close(actual, expected, name=""):
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-8, name


def episode_of(*turns):
    """From a (context, sampled ids, advantage) for each turn."""
    episode, seen = Episode(env_id="test", seed=0, split="train", step=1, group=0), []
    for context, sampled, advantage in turns:
        kept = 0
        while kept < min(len(seen), len(context)) and seen[kept] == context[kept]:
            kept += 1
        turn = Turn(
            observation="",
            kept=kept,
            added_ids=context[kept:],
            sampled_ids=sampled,
            logprobs=[],
            versions=[],
            finish_reason="stop",
            reply="",
            action=Action(""),
            advantage=advantage,
            previous=episode.turns[-1] if episode.turns else None,
        )
        episode.turns.append(turn)
        seen = context + sampled
    return episode


class ScriptedEngine:
    """Stands in for a model that says just what a test needs. It repeats its last reply."""

    def __init__(self, replies):
        self.replies, self.requests = replies, []

    async def generate(self, request):
        reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        ids = reply[: request.max_tokens]
        reason = "stop" if ids == reply else "length"
        return Completion(ids, [-1.0] * len(ids), reason, [VersionSpan(len(ids), 0)])


def real_template(name):
    return Path(__file__).parents[1] / f".venv/trl/trl/chat_templates/{name}.jinja"


def qwen_tokenizer(template):
    """Qwen3's vocabulary if it is at hand, and otherwise SmolLM2's with Qwen3's markup added."""
    if data := os.environ.get("AGENTRL_TEST_DATA"):
        tokenizer = AutoTokenizer.from_pretrained(Path(data, "qwen3_tokenizer"))
    else:
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        backend, line_ends = tokenizer.backend_tokenizer, Split(Regex(r"\n+"), "isolated")
        backend.pre_tokenizer = Sequence([line_ends, backend.pre_tokenizer])  # as Qwen's keeps them
        tags = ("think", "tool_call", "tool_response")
        tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    tokenizer.chat_template = real_template(template).read_text()
    return tokenizer


def chat_format(tokenizer, more_eos=(), **options):
    return ChatFormat(tokenizer, frozenset([tokenizer.eos_token_id, *more_eos]), options)


def agent_loop(chat, engine, make_env, make_agent=ChatAgent, context=4096, timeout=60, **limits):
    policy = ModelPolicy(engine, Sampling(stop_ids=chat.stop_ids))
    env = EnvConfig(id="test-env", timeout=timeout)
    rollout = RolloutConfig(**limits)
    conversations = partial(TokenConversation, TokenSetup(chat, policy, rollout, context))
    return AgentLoop(env, make_pool(env, make_env), make_agent, conversations, rollout)


def play(loop, size=1, row=None):
    scheduler = Scheduler(loop.play, independently(size), loop.limits.in_play())
    (group,) = asyncio.run(scheduler.play([Task("train", 0, 7, row)], step=1))
    return group if size > 1 else group[0]


def command(*arguments, typed=None):
    """Runs `agentrl` in this process, and returns what it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def install(folder, entry_points, group="agentrl.envs"):
    """What pip leaves behind for entry points."""
    info = folder / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    lines = (f"{name} = {target}\n" for name, target in entry_points.items())
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(lines))


def read_metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def exported_weights(run):
    return load_file(Path(run) / "model" / "model.safetensors")


def same_weights(first, second):
    first, second = exported_weights(first), exported_weights(second)
    return all(torch.equal(first[name], second[name]) for name in first)


def assert_same_as_unbroken(recipe, tmp_path, doubled=()):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    agentrl.train(recipe, run={"dir": unbroken})

    def untimed(folder, times=1):
        lines = [m | {name: times * m[name] for name in doubled} for m in read_metrics(folder)]
        return [{k: v for k, v in m.items() if not k.startswith(_TIMED)} for m in lines]

    assert same_weights(run, unbroken)
    assert untimed(run) == untimed(unbroken, times=2)
    assert agentrl.read_episodes(run) == agentrl.read_episodes(unbroken)
    plotted = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("reward")
    assert [point.step for point in plotted] == [line["step"] for line in read_metrics(run)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
