import pytest
from support import episode_of, load_decoder, load_oracle
from torch._dynamo.utils import counters
from torch._inductor import config

from agentrl.config.loss import LossConfig
from agentrl.config.training import TrainerConfig
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.model.devices.compute import ComputeThread
from tests.engines.test_engine import assert_true_logprobs, generate, request, two_letters
from tests.trainer.test_gradients import assert_same_gradients, gradients_of, oracle_gradients


@pytest.fixture(autouse=True)
def scalar_kernels():
    """Trying the CPU's vector instructions, and parsing their headers, took most of the time."""
    with config.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": False}):
        yield


def test_compiled_layers_give_transformers_gradients_at_any_length(tiny_model):
    decoder, graphs = load_decoder(tiny_model, compile=True, checkpointing=True), []
    for length in (9, 30):
        groups = [[episode_of((list(range(1, length)), [40 + n] * n, n - 2.5)) for n in (1, 2, 5)]]
        actual, _ = gradients_of(decoder, groups, TrainerConfig(), LossConfig())
        expected, _ = oracle_gradients(load_oracle(tiny_model), groups, LossConfig())
        assert_same_gradients(actual, expected)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1] > 0


def test_compiled_layers_sample_with_true_logprobs(tiny_model):
    decoder, oracle = load_decoder(tiny_model, compile=True), load_oracle(tiny_model)
    requests = [request(seed=seed) for seed in range(5)]
    with ComputeThread() as compute:
        replies = generate(EmbeddedEngine(decoder, two_letters, compute, 256, 4096), *requests)
    for asked, reply in zip(requests, replies, strict=True):
        assert_true_logprobs(oracle, asked.prompt_ids, reply)
