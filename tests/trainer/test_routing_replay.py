"""The trainer on the engine's experts, against transformers with its routers overruled."""

import asyncio
import base64
import io

import numpy as np
import pytest
from like_one_process import make_groups
from routes import assert_oracles_routing, made_up_routing, routed, with_routing
from support import MOE, load_decoder, load_oracle, oracle_logprobs, read_metrics, write_model

import agentrl
from agentrl.config.loss import LossConfig
from agentrl.config.training import TrainerConfig
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.engines.protocol import Request, Sampling
from agentrl.engines.vllm.routing import decoded, joined
from agentrl.episode import played_turns
from agentrl.model.devices.compute import ComputeThread
from tests.trainer.test_gradients import assert_same_gradients, gradients_of


@pytest.fixture(scope="module", params=["qwen3_moe", "mixtral", "deepseek_v3", "glm4_moe"])
def folder(request, tiny_model, family_folder, tmp_path_factory):
    if request.param != "qwen3_moe":
        return family_folder(request.param)
    return write_model(tmp_path_factory.mktemp("m"), tiny_model, "qwen3_moe", **MOE)


def update(folder, groups, **trainer):
    """The gradients, under transformers' names, and the metrics."""
    model = load_decoder(folder, checkpointing=trainer.get("activation_checkpointing", False))
    gradients, report = gradients_of(model, groups, TrainerConfig(**trainer), LossConfig())
    return gradients, report.metrics()


def test_gradients_equal_transformers_on_the_given_experts(folder):
    groups, oracle = make_groups(), load_oracle(folder)
    with_routing(turns := played_turns(groups), [4, 4])
    total, differs = 0, []
    for turn in turns:
        given = made_up_routing(turn.context_ids + turn.sampled_ids, [4, 4])
        with routed(oracle, given) as own:
            logprobs = oracle_logprobs(oracle, turn.context_ids, turn.sampled_ids)
        total -= turn.advantage * logprobs.sum()
        if turn.previous is not None:  # each of these ends a row
            differs += [(np.sort(own[n]) != np.sort(given[:, n])).any(1)[:-1] for n in own]
    (total / sum(len(turn.sampled_ids) for turn in turns)).backward()
    expected = {name: weight.grad for name, weight in oracle.named_parameters()}
    for share in (True, False):
        trainer = {"share_prefixes": share, "activation_checkpointing": share}
        found, metrics = update(folder, groups, **trainer, micro_batch_tokens=100)
        assert_same_gradients(found, expected)
        assert metrics["trainer/routing_replayed"] == 1
    assert metrics["trainer/routing_differed"] == pytest.approx(np.concatenate(differs).mean())


@pytest.mark.parametrize(
    "spoil",
    [lambda r: None, lambda r: r[1:], lambda r: r[:, :1], lambda r: 0 * r, lambda r: r + 8],
    ids=["absent", "edited turn", "other layers", "one expert twice", "no such expert"],
)
def test_the_router_chooses_where_the_record_is_of_no_use(family_folder, spoil):
    folder, groups = family_folder("mixtral"), make_groups()
    with_routing(turns := played_turns(groups), [4, 4])
    expected, metrics = update(folder, groups, replay_routing=False)
    assert not any("routing" in name for name in metrics)
    for turn in turns:
        turn.routing = spoil(turn.routing)
    found, metrics = update(folder, groups)
    assert_same_gradients(found, expected)
    assert metrics["trainer/routing_replayed"] == 0 and "trainer/routing_differed" not in metrics


def test_the_embedded_engine_tells_its_experts_for_cached_tokens_too(folder):
    oracle, ids = load_oracle(folder), list(range(3, 43))

    async def two_turns(seed, prompt):
        for _ in range(2):
            reply = await engine.generate(Request(prompt, 6, seed, Sampling(), wants_routing=True))
            assert_oracles_routing(oracle, prompt, reply)
            prompt = [*prompt, *reply.ids[: 2 * seed], 7]

    async def together():
        await asyncio.gather(*map(two_turns, range(4), [ids, ids, ids[::-1], ids[:1]]))
        assert (await engine.generate(Request(ids, 1, 0, Sampling()))).routing is None

    with ComputeThread() as compute:  # with so small a cache, slots are used again
        engine = EmbeddedEngine(load_decoder(folder), str, compute, 256, 64)
        asyncio.run(together())


AGENT = """
import asyncio
from openai import AsyncOpenAI

async def solve(task, base_url):
    async def ask(chat, text):
        chat = [*chat, {"role": "user", "content": text}]
        reply = await client.chat.completions.create(model="policy", messages=chat)
        return [*chat, reply.choices[0].message]

    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        first = await ask([], "one")
        second, _ = await asyncio.gather(ask(first, "two"), ask([], "aside"))
        return float(sum(map(ord, (await ask(second, "three"))[-1].content)) % 7)
"""


@pytest.mark.parametrize("through", ["branches", "the gateway"])
def test_every_token_keeps_its_record(through, recipe, family_folder, tmp_path):
    recipe["model"]["path"] = str(family_folder("mixtral"))
    if through == "branches":
        recipe["rollout"]["branching"] = {"at": "random"}
    else:
        (tmp_path / "agent.py").write_text(AGENT)
        recipe["env"]["id"], recipe["rollout"]["max_turns"] = f"{tmp_path}/agent.py:solve", 4
    agentrl.train(recipe, run={"steps": 1}, eval={"tasks": 0})
    (line,) = read_metrics(tmp_path / "run")
    assert line["failed"] == 0 and line["trainer/routing_replayed"] == 1
    assert line["trainer/routing_differed"] < 0.01  # records of other tokens would


def as_vllm_sends(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def test_an_interrupted_reply_keeps_the_experts_that_sampled_each_token():
    first, second = (decoded(as_vllm_sends(np.full((n, 2, 2), n)), n) for n in (3, 7))
    assert joined([first, second], 6)[:, 0, 0].tolist() == [3, 3, 3, 7, 7, 7]
    assert joined([None, second], 6) is None
    assert decoded(as_vllm_sends(0 * first), 3) is None
    for wrong in (
        as_vllm_sends(first[:2]),
        as_vllm_sends(first / 2),
        as_vllm_sends(first)[:-9],
        "",
    ):
        with pytest.raises(ValueError):
            decoded(wrong, 3)
