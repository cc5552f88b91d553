from support import episode_of, load_decoder, load_oracle
from test_gradients import assert_same_gradients, gradients_of, oracle_gradients
from torch._dynamo.utils import counters

from agentrl.config.loss import LossConfig
from agentrl.config.training import TrainerConfig


def test_compiled_layers_give_transformers_gradients_at_any_length(tiny_model):
    decoder, graphs = load_decoder(tiny_model, compile=True, checkpointing=True), []
    for length in (9, 30):
        groups = [[episode_of((list(range(1, length)), [40 + n] * n, n - 2.5)) for n in (1, 2, 5)]]
        actual, _ = gradients_of(decoder, groups, TrainerConfig(), LossConfig())
        expected, _ = oracle_gradients(load_oracle(tiny_model), groups, LossConfig())
        assert_same_gradients(actual, expected)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1] > 0
