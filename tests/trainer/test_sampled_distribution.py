"""The expected gradient is the exact policy gradient of the distribution that is sampled."""

import itertools

import numpy as np
import pytest
import torch
from support import episode_of, load_decoder, load_oracle, write_model
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from agentrl.config.loss import LossConfig
from agentrl.config.training import TrainerConfig
from agentrl.engines.protocol import Sampling
from agentrl.engines.sampling import estimate_drawn
from agentrl.episode import VersionSpan
from agentrl.model.families.native import hugging_face_name
from agentrl.trainer import head
from agentrl.trainer.trainer import Trainer

VOCABULARY, PROMPT = 6, [1, 2, 3]
SETTINGS = [
    Sampling(),
    Sampling(0.6),
    Sampling(top_k=3),
    Sampling(0.8, top_p=0.7),
    Sampling(1.3, min_p=0.4),
    Sampling(0.8, top_k=4, top_p=0.9, min_p=0.1),
]


@pytest.fixture(scope="module")
def toy(tiny_model, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("toy"), tiny_model, vocab_size=VOCABULARY)


def drawn(oracle, context, sampling):
    warpers = [TemperatureLogitsWarper(float(sampling.temperature))]
    warpers += [MinPLogitsWarper(sampling.min_p), TopKLogitsWarper(sampling.top_k or VOCABULARY)]
    warpers += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    ids = torch.tensor([context])
    return LogitsProcessorList(warpers)(ids, oracle(ids).logits[:, -1]).softmax(-1)[0]


def gradients(decoder, trainer, group):
    found = []
    trainer.optimizer.step = lambda lr: (
        found.append(
            {hugging_face_name(name): w.grad.to_dense() for name, w in decoder.weights().items()}
        )
        or 1.0
    )
    trainer.update([group], 0)
    return found[0]


@pytest.mark.parametrize("sampling", SETTINGS, ids=lambda s: str(list(vars(s).values())[:4]))
def test_over_all_replies_of_two_tokens(toy, monkeypatch, sampling):
    monkeypatch.setattr(head, "_LOGITS_PER_CHUNK", 2 * VOCABULARY)
    oracle, decoder, group, expected_reward = load_oracle(toy), load_decoder(toy), [], 0
    rewards = np.random.default_rng(0).normal(size=(VOCABULARY, VOCABULARY))
    for first, second in itertools.product(range(VOCABULARY), repeat=2):
        chance = drawn(oracle, PROMPT, sampling)[first]
        chance = chance * drawn(oracle, [*PROMPT, first], sampling)[second]
        expected_reward += chance * rewards[first, second]
        if chance:  # each reply once, weighed by how often it is drawn
            weighed = chance.item() * rewards[first, second]
            group.append(episode_of((PROMPT, [first, second], weighed)))
    assert (len(group) < VOCABULARY**2) == sampling.truncates
    expected_reward.backward()
    found = gradients(decoder, Trainer(decoder, TrainerConfig(), LossConfig(), sampling), group)
    for name, weight in oracle.named_parameters():
        torch.testing.assert_close(-2 * len(group) * found[name], weight.grad, atol=1e-5, rtol=1e-3)


def test_the_kept_tokens_stay_those_of_the_steps_start(toy):
    """One token is kept, so its ratio stays 1, however far the entropy bonus moves the others."""
    decoder, sampling = load_decoder(toy), Sampling(top_k=1)
    order = drawn(load_oracle(toy), PROMPT, Sampling()).argsort().tolist()
    trainer = Trainer(decoder, TrainerConfig(passes=8), LossConfig(entropy=5), sampling)
    metrics = trainer.update([[episode_of((PROMPT, [order[-1]], 1.0))]], 0.05).metrics()
    assert metrics["ratio"] == 1 and metrics["entropy"] > 0 and metrics["trainer/updates"] == 8
    # The engine may round otherwise, and draw a token that the trainer would not keep.
    metrics = trainer.update([[episode_of((PROMPT, [token], 1.0)) for token in order]], 0).metrics()
    assert metrics["ratio"] == 1 and metrics["trainer/updates"] == 8


def test_the_engines_weight_is_that_of_the_tempered_distributions(toy):
    engine, trainer = torch.tensor([[2.0, 0], [1.5, 0]]).log_softmax(1)
    both = estimate_drawn(
        torch.stack([engine, trainer]), torch.stack([engine, trainer])[:, 1], Sampling(0.6)
    )
    assert (both[1] - both[0]).exp() == pytest.approx(2.20, abs=0.005)

    sampling, oracle = Sampling(0.6, top_k=4), load_oracle(toy)
    ours = drawn(oracle, PROMPT, sampling)
    episode = episode_of((PROMPT, [int(ours.argmax())], 1.0))
    (turn,) = episode.turns
    turn.logprobs, turn.versions = [-1.0], [VersionSpan(1, 0)]
    turn.drawn_logprobs = [(ours.max() / 1.25).log().item()]
    trainer = Trainer(
        load_decoder(toy), TrainerConfig(), LossConfig(engine_correction="cap"), sampling
    )
    assert trainer.update([[episode]], 0).metrics()["engine_weight"] == pytest.approx(1.25)
