import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import load_decoder, load_oracle, oracle_distributions, oracle_logprobs, write_model
from transformers import generation

from agentrl.engines import batcher, recurrent_states
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.engines.protocol import Request, Sampling
from agentrl.engines.sampling import distribution, draw
from agentrl.model.devices.compute import ComputeThread

PROMPT = list(range(20, 60))


def two_letters(ids):
    return "".join(["ab", "cd", "ef", "gh"][i % 4] for i in ids)


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("engine"), tiny_model, head_dim=8)


@pytest.fixture(scope="module")
def oracle(folder):
    return load_oracle(folder)


@pytest.fixture
def decoder(folder):
    return load_decoder(folder)


@pytest.fixture
def make_engine(decoder):
    with ComputeThread() as compute:
        yield lambda cache=4096: EmbeddedEngine(decoder, two_letters, compute, 256, cache)


def request(prompt=PROMPT, tokens=8, seed=0, **sampling):
    return Request(prompt, tokens, seed, Sampling(**sampling))


def generate(engine, *requests):
    async def together():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(together())


def assert_true_logprobs(oracle, prompt, completion):
    expected = oracle_logprobs(oracle, prompt, completion.ids).tolist()
    assert completion.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5", "mistral"])
def with_each_cache(request, folder, family_folder):
    """Of all keys, of recurrent states, and of keys under a sliding window."""
    own = folder if request.param == "qwen3" else family_folder(request.param)
    return load_decoder(own), load_oracle(own)


@settings(max_examples=30)
@given(
    prompts=st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=20), min_size=1, max_size=8),
    cache=st.sampled_from([40, 60, 4096]),
    per_step=st.sampled_from([1, 7, 1024]),
    temperature=st.sampled_from([0.0, 0.6, 1.5]),
)
@example(  # it catches up on recurrent states a token at a time, which looks like decoding
    prompts=[
        list(map(int, digits))
        for digits in "22 2 1112121222212 2221122221211121 121 1111 11111222121 2221122".split()
    ],
    cache=40,
    per_step=1,
    temperature=0.6,
)
def test_logprobs_are_plain_and_true_under_any_cache_pressure(
    with_each_cache, prompts, cache, per_step, temperature
):
    decoder, oracle = with_each_cache

    async def three_turns(seed, prompt):
        later, places, logprobs = [], [], []
        for turn in range(3):
            tokens = 1 + (seed + turn) % 5
            reply = await engine.generate(
                request(prompt + later, tokens, seed, temperature=temperature, top_k=3)
            )
            places += range(len(later), len(later) + len(reply.ids))
            later, logprobs = [*later, *reply.ids, 1], logprobs + reply.logprobs
        with torch.no_grad():
            expected = oracle_logprobs(oracle, prompt, later)[places].tolist()
        assert logprobs == pytest.approx(expected, abs=1e-4)

    async def together():
        await asyncio.gather(*(three_turns(*numbered) for numbered in enumerate(prompts)))

    with pytest.MonkeyPatch.context() as patch, ComputeThread() as compute:
        patch.setattr(batcher, "_TOKENS_PER_STEP", per_step)
        patch.setattr(recurrent_states, "_FEWEST", 8)
        engine = EmbeddedEngine(decoder, two_letters, compute, 256, cache)
        asyncio.run(together())


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("shared", [0, 40])
@pytest.mark.parametrize("own_lengths", [[5], [0, 0, 0], [9, 3, 8, 8, 6], [1, 1, 1, 150]])
def test_long_replies_of_a_steady_batch_have_true_logprobs(
    folder, oracle, bf16, shared, own_lengths
):
    prompts = [PROMPT[:shared] + [100 + n] * own or [1] for n, own in enumerate(own_lengths)]
    requests = [request(prompt, 80 - 7 * n, seed=n) for n, prompt in enumerate(prompts)]
    with ComputeThread() as compute:
        engine = EmbeddedEngine(load_decoder(folder, bf16=bf16), two_letters, compute, 256, 4096)
        firsts = generate(engine, *requests)
        # These read the keys that the long replies left in the cache.
        contexts = [prompt + first.ids for prompt, first in zip(prompts, firsts, strict=True)]
        seconds = generate(engine, *(request(context, 4) for context in contexts))
    for prompt, reply in zip(prompts + contexts, firsts + seconds, strict=True):
        expected = oracle_logprobs(oracle, prompt, reply.ids).tolist()
        assert reply.logprobs == pytest.approx(expected, abs=0.1 if bf16 else 1e-4)


def test_no_token_is_computed_twice_across_episodes_and_turns(make_engine, decoder):
    engine, computed = make_engine(), []
    decoder.module.tok_embeddings.register_forward_hook(
        lambda _, x, __: computed.append(x[0].numel())
    )
    firsts = generate(engine, *(request(seed=seed) for seed in range(8)))
    counters = engine.take_counters()
    assert (counters.prompt_tokens, counters.prefilled_tokens) == (8 * 40, 40)

    contexts = [[*PROMPT, *first.ids, 5, 6, 7] for first in firsts] + [PROMPT]
    seconds = generate(engine, *(request(context, seed=99) for context in contexts))
    counters = engine.take_counters()
    assert (counters.prefilled_tokens, counters.evicted_tokens) == (8 * (1 + 3), 0)
    inputs = [context + reply.ids[:-1] for context, reply in zip(contexts, seconds, strict=True)]
    assert sum(computed) == len({tuple(ids[:n]) for ids in inputs for n in range(1, len(ids) + 1)})


def test_a_recurrent_model_goes_on_from_the_nearest_state(family_folder):
    def prefilled(*prompts):
        replies = generate(engine, *(request(p, seed=n) for n, p in enumerate(prompts)))
        return engine.take_counters().prefilled_tokens, replies

    with ComputeThread() as compute:
        engine = EmbeddedEngine(load_decoder(family_folder("qwen3_5")), str, compute, 256, 4096)
        count, firsts = prefilled(*[PROMPT] * 8)
        assert count == 40
        assert prefilled(*([*PROMPT, *first.ids, 5, 6, 7] for first in firsts))[0] == 8 * (1 + 3)
        # None was kept in the middle of the prompt, until a sequence left it there.
        assert prefilled([*PROMPT[:30], 1])[0] == 31
        assert prefilled([*PROMPT[:30], 2])[0] == 1


def test_few_states_serve_many_episodes_and_catching_up_keeps_to_a_step(family_folder, monkeypatch):
    decoder, passes = load_decoder(family_folder("qwen3_5")), []
    decoder.module.model.norm.register_forward_hook(lambda _, x, __: passes.append(x[0].shape[1]))
    contexts = [[n + 1] * 5 for n in range(40)]
    with ComputeThread() as compute:
        engine = EmbeddedEngine(decoder, str, compute, 256, 4096)  # with 64 states
        generate(engine, request([99] * 200, 1))
        monkeypatch.setattr(batcher, "_TOKENS_PER_STEP", 50)
        for turn in range(4):
            engine.take_counters()
            replies = generate(engine, *(request(context, 3) for context in contexts))
            assert engine.take_counters().prefilled_tokens == 40 * (3 if turn else 5)
            contexts = [[*c, *r.ids, 1, 2] for c, r in zip(contexts, replies, strict=True)]
        generate(engine, request([99] * 199 + [1], 1))
    assert engine.take_counters().prefilled_tokens == 200 and max(passes[1:]) == 50


def test_a_full_cache_evicts_what_was_used_least_recently(make_engine):
    engine = make_engine(cache=100)
    old, recent, new = ([token] * 40 for token in (1, 2, 3))
    for prompt in (recent, old, recent, new):
        generate(engine, request(prompt, tokens=1))
    assert engine.take_counters().evicted_tokens == 20
    generate(engine, request(recent, tokens=1))
    assert engine.take_counters().prefilled_tokens == 0
    generate(engine, request(old, tokens=1))
    assert engine.take_counters().prefilled_tokens == 20


def test_a_request_joins_and_leaves_while_a_longer_one_runs(make_engine):
    engine = make_engine()

    async def race():
        long = asyncio.create_task(engine.generate(request(tokens=200)))
        for seed in range(3):
            await engine.generate(request([1, 2, 3], 2, seed))
        assert not long.done()
        long.cancel()
        await engine.publish(1)
        assert engine.take_counters().sampled_tokens < 200

    asyncio.run(race())


def test_a_seed_decides_a_reply_whatever_else_is_in_the_batch(make_engine):
    (alone,) = generate(make_engine(), request(seed=3))
    crowd = generate(
        make_engine(), *(request(seed=seed) for seed in range(8)), request([9], top_k=2)
    )
    assert crowd[3].ids == alone.ids
    assert len({tuple(reply.ids) for reply in crowd}) == 9


def test_after_publishing_the_cache_is_not_stale(make_engine, decoder, folder):
    engine, oracle = make_engine(), load_oracle(folder)
    (before,) = generate(engine, request())
    with torch.no_grad():
        decoder.weights()["layers.0.attention.qkv_linear.wk.weight"].neg_()
        oracle.model.layers[0].self_attn.k_proj.weight.neg_()
    asyncio.run(engine.publish(4))
    (after,) = generate(engine, request())
    assert_true_logprobs(oracle, PROMPT, after)
    assert (before.versions, after.versions) == ([(8, 0)], [(8, 4)])


def test_either_stop_id_ends_the_reply_and_is_kept(make_engine):
    (free,) = generate(make_engine(), request())
    for last in (2, 5):
        (reply,) = generate(make_engine(), request(stop_ids=frozenset([free.ids[last], 399])))
        assert (reply.ids, reply.finish_reason) == (free.ids[: last + 1], "stop")
    assert free.finish_reason == "length"


def test_a_stop_string_that_ends_inside_a_token_keeps_the_whole_token(make_engine):
    (reply,) = generate(make_engine(), request(tokens=200, stop_strings=("bc", "never")))
    text = two_letters(reply.ids)
    assert text.index("bc") == len(text) - 3
    assert (len(reply.logprobs), reply.finish_reason) == (len(reply.ids), "stop")


def test_greedy_with_a_penalty_equals_transformers_generate(make_engine, oracle):
    (reply,) = generate(make_engine(), request(tokens=40, temperature=0, repetition_penalty=1.5))
    expected = oracle.generate(
        torch.tensor([PROMPT]), max_new_tokens=40, repetition_penalty=1.5, eos_token_id=None
    )
    assert reply.ids == expected[0, 40:].tolist()


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.5, 1.0, 1.7]),
    top_k=st.sampled_from([None, 1, 7, 500]),
    top_p=st.sampled_from([0.01, 0.7, 1.0]),
    min_p=st.sampled_from([0.0, 0.1]),
    penalty=st.sampled_from([1.0, 1.3]),
)
def test_filters_equal_transformers(seed, temperature, top_k, top_p, min_p, penalty):
    random = torch.Generator().manual_seed(seed)
    logits, seen = (
        3 * torch.randn(3, 50, generator=random),
        torch.randint(50, (3, 20), generator=random),
    )
    filters = generation.LogitsProcessorList(
        [
            generation.RepetitionPenaltyLogitsProcessor(penalty),
            generation.TemperatureLogitsWarper(temperature),
            generation.MinPLogitsWarper(min_p),
            generation.TopKLogitsWarper(top_k or 50),
            generation.TopPLogitsWarper(top_p),
        ]
    )
    probs = distribution(logits, Sampling(temperature, top_k, top_p, min_p, penalty), seen.tolist())
    expected = filters(seen, logits).softmax(1)
    torch.testing.assert_close(probs / probs.sum(1, keepdim=True), expected)


def test_draws_follow_the_models_distribution(make_engine, oracle):
    requests = [request(tokens=1, seed=seed, temperature=0.5) for seed in range(4000)]
    tokens = [reply.ids[0] for reply in generate(make_engine(), *requests)]
    expected = oracle_distributions(oracle, PROMPT, [0], 0.5)[0].exp().detach().numpy()
    observed = np.bincount(tokens, minlength=400) / 4000
    assert np.abs(observed.cumsum() - expected.cumsum()).max() < 1.95 / 4000**0.5  # KS, p = 0.001
    assert draw(torch.tensor([[0.0, 0.3, 0.0]] * 2), [0.0, 1 - 2**-53]).tolist() == [1, 1]


def test_a_bad_request_or_a_failing_step_does_not_break_the_engine(make_engine, decoder, oracle):
    engine, good = make_engine(), request()
    for change in (
        {"prompt_ids": []},
        {"max_tokens": 0},
        {"max_tokens": 217},
        {"prompt_ids": [400]},
    ):
        with pytest.raises(ValueError, match="token"):
            generate(engine, replace(good, **change))
    poisoned = decoder.module.norm.register_forward_hook(lambda _, __, hidden: hidden * torch.nan)
    with poisoned, pytest.raises(FloatingPointError):
        generate(engine, good)
    assert_true_logprobs(oracle, PROMPT, *generate(engine, good))
