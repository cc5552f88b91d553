"""The embedded engine in bf16, on the first turn of all the episodes at once."""

import numpy as np
import torch

from agentrl.config.engine import EngineConfig
from agentrl.config.training import KernelsConfig, ModelConfig
from agentrl.engines.batcher import Batcher, Generation
from agentrl.engines.protocol import Request, Sampling
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.hf.files import open_model
from agentrl.model.kernels.selection import kernels_for
from agentrl.trainer.head import score
from agentrl.trainer.packing import Branch, expand
from agentrl.trainer.rows import Targets
from agentrl.trainer.token_ids import TokenIds
from benchmarks.device.bench import Bench, Figures
from benchmarks.machine import seconds_of
from benchmarks.made_up_episodes import made_up_groups


def measure(bench: Bench) -> Figures:
    files, shape = open_model(ModelConfig(path=bench.large_model())), bench.size.episodes
    kernels = kernels_for(bench.kind, True, KernelsConfig())
    model = Decoder(files, Build(shape.tokens, bf16=True, device=bench.device, kernels=kernels))
    groups = made_up_groups(shape, model.config.vocab_size)
    prompts = [episode.turns[0].added_ids for group in groups for episode in group]
    batcher = Batcher(model, files.tokenizer.decode, shape.groups * shape.group_size * shape.tokens)

    def generate(tokens: int) -> list[Generation]:
        batcher.clear()
        requests = (Request(ids, tokens, seed, Sampling()) for seed, ids in enumerate(prompts))
        batcher.waiting.extend(generations := list(map(Generation, requests)))
        while batcher.waiting or batcher.running:
            batcher.step()
        return generations

    generate(2)
    done: list[Generation] = []
    seconds = seconds_of(lambda: done.extend(generate(shape.reply)), bench.device)
    yield "sequences", len(done)
    yield "sampled_tokens_per_s", round(sum(len(each.sampled) for each in done) / seconds)

    row = Targets(TokenIds().continued(0, done[-1].ids), shape.prompt + np.arange(shape.reply))
    with torch.no_grad():
        logprobs = score(model, expand([Branch(row, 0)]), 1.0).logprobs.tolist()
    yield "logprob_gap", (gap := float(np.abs(np.subtract(logprobs, done[-1].logprobs)).mean()))
    assert gap <= EngineConfig().gap_limit(True), "The engine and the trainer disagree."
