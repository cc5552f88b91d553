"""Continuous batching on the trainer's model: each step prefills and decodes in one pass."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.engines.contiguous_kv import STEPS, ContiguousKV, worth_copying
from agentrl.engines.protocol import Decode, EngineCounters, Request, Sampling
from agentrl.engines.recurrent_states import TOKENS_PER_STATE, RecurrentStates, state_bytes
from agentrl.engines.sampling import distribution, draw
from agentrl.engines.token_trie import Node, TokenTrie
from agentrl.episode import Choices, FinishReason
from agentrl.model.attention import Layout, Segment
from agentrl.model.decoder import Decoder
from agentrl.model.mixing import Cache

# These two bound the memory of a step: its activations and its logits.
_TOKENS_PER_STEP = 1024
_MAX_RUNNING = 128
_DEFAULT_CACHE_BYTES = 2**30
_DEFAULT_CACHE_TOKENS = 2**18


class Generation:
    """A request on its way through the batcher."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.ids = list(request.prompt_ids)
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.routing: Choices | None = None
        """Once it is over, if its request wants it and the model has experts."""
        self.abandoned = False
        self.rng = np.random.default_rng(request.seed)
        self.path: list[Node] = []
        # The last sampled token is never an input, so it takes no slot.
        self.slots = np.empty(len(self.ids) + request.max_tokens - 1, dtype=np.int64)

    @property
    def sampled(self) -> list[int]:
        return self.ids[len(self.request.prompt_ids) :]


class Work(NamedTuple):
    """The last `tokens` of a generation before `stop`, to be computed in this step."""

    generation: Generation
    tokens: int
    stop: int


def default_cache_tokens(model: Decoder, max_context: int) -> int:
    cache, heads, size = model.family.cache, model.family.heads, model.build.compute_dtype.itemsize
    keys_and_values = 2 * len(cache.attention_layers) * heads.keys * heads.size * size
    states = state_bytes(cache.recurrent_layers, size) // TOKENS_PER_STATE
    per_token = int(keys_and_values + states + model.config.hidden_size * 4)
    return max(max_context, min(_DEFAULT_CACHE_BYTES // per_token, _DEFAULT_CACHE_TOKENS))


class Batcher:
    def __init__(self, model: Decoder, decode: Decode, cache_tokens: int) -> None:
        self._model = model
        self._decode = decode
        config, dtype, device = model.config, model.build.compute_dtype, model.device
        layers, self._window, recurrent = model.family.cache
        self._place_of = {layer: place for place, layer in enumerate(layers)}
        shape = (len(layers), cache_tokens, *model.family.heads[1:])
        self._keys = torch.empty(shape, dtype=dtype, device=device)
        self._values = torch.empty_like(self._keys)
        self._states, self._most_running = None, _MAX_RUNNING
        if recurrent:
            self._states = RecurrentStates(recurrent, cache_tokens, dtype, device)
            self._most_running = min(_MAX_RUNNING, self._states.most_sequences)
        # With its last hidden state cached too, a known prompt needs no forward pass at all.
        self._hidden = torch.empty(cache_tokens, config.hidden_size, device=device)
        self._trie = TokenTrie(cache_tokens)
        self._counters = EngineCounters()
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self._decoded_last: list[Generation] = []
        self._contiguous: ContiguousKV | None = None

    def clear(self) -> None:
        """Forget all sequences and everything cached."""
        self._counters.evicted_tokens += self._trie.evicted
        self._trie = TokenTrie(self._trie.capacity)
        self.waiting.clear()
        self.running.clear()
        self._decoded_last, self._contiguous = [], None
        if self._states is not None:
            self._states.clear()

    def take_counters(self) -> EngineCounters:
        counters, self._counters = self._counters, EngineCounters()
        evicted, self._trie.evicted = self._trie.evicted, 0
        return replace(counters, evicted_tokens=counters.evicted_tokens + evicted)

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Advance the running generations by a token. Returns those that are over."""
        self._forward(self._schedule())
        by_sampling: dict[Sampling, list[Generation]] = {}
        for generation in self.running:
            if len(generation.path) == len(generation.ids):
                by_sampling.setdefault(generation.request.sampling, []).append(generation)
        for sampling, generations in by_sampling.items():
            self._sample(generations, sampling)
        over = [g for g in self.running if g.finish_reason or g.abandoned]
        for generation in over:
            self._trie.release(generation.path)
            self.running.remove(generation)
            self._contiguous = None  # the trainer may need their memory next
        return over

    def _schedule(self) -> list[Work]:
        """Who computes how many tokens in this step. Tokens that the trie has are not computed."""
        work, budget, place = list[Work](), _TOKENS_PER_STEP, 0
        while place < len(self.running) or (budget and self._admit_next()):
            generation = self.running[place]
            place += 1
            if self._states is not None:
                budget -= self._catch_up(generation, self._states, budget, work)
            if added := self._extend(generation, budget):
                reached = len(generation.path)
                work.append(Work(generation, added, reached))
                budget -= added
                if not generation.logprobs:
                    self._counters.prefilled_tokens += added
                if self._states is not None:
                    self._states.join_pass(generation.path, reached - added, reached)
        return work

    def _extend(self, generation: Generation, budget: int) -> int:
        known = len(generation.path)
        added = self._trie.extend(generation.path, generation.ids, budget)
        reached = len(generation.path)
        generation.slots[known:reached] = [node.slot for node in generation.path[known:]]
        return added

    def _catch_up(
        self, generation: Generation, states: RecurrentStates, budget: int, work: list[Work]
    ) -> int:
        """Cached tokens past the nearest state are computed again. Returns how many in this step.

        They are a segment of their own, so that a state is kept where the sequence leaves them.
        """
        self._extend(generation, 0)
        start, known = states.nearest(generation.path), len(generation.path)
        if again := min(known - start, budget) if known < len(generation.ids) else 0:
            work.append(Work(generation, again, start + again))
            states.join_pass(generation.path, start, start + again)
            self._counters.prefilled_tokens += again
        return again

    def _admit_next(self) -> bool:
        """Admit only what is sure to fit to its last token, so nothing is ever pre-empted."""
        if not self.waiting or len(self.running) == self._most_running:
            return False
        generation = self.waiting[0]
        promised = sum(len(other.slots) - len(other.path) for other in self.running)
        needed = len(generation.slots) - self._trie.held_prefix(generation.ids)
        if self._trie.held + promised + needed > self._trie.capacity:
            return False
        self.running.append(self.waiting.popleft())
        self._counters.prompt_tokens += len(generation.ids)
        return True

    def _forward(self, work: list[Work]) -> None:
        if not work:
            return
        layout = Layout.of([Segment(count, g.slots[:stop]) for g, count, stop in work])
        tokens = np.array(
            [node.token for g, count, stop in work for node in g.path[stop - count : stop]]
        )
        slots = torch.as_tensor(layout.own_slots(), device=self._model.device)
        contiguous = self._contiguous_for(work)

        def store(layer: int, k_TNH: Tensor, v_TNH: Tensor) -> tuple[Tensor, Tensor]:
            place = self._place_of[layer]
            keys = self._keys[place].index_copy_(0, slots, k_TNH)
            values = self._values[place].index_copy_(0, slots, v_TNH)
            return contiguous.store(place, k_TNH, v_TNH) if contiguous else (keys, values)

        cache = Cache(store, contiguous.attend if contiguous else None, self._states)
        self._hidden[slots] = self._model.hidden(tokens, layout, cache).float()
        if self._states is not None:
            self._states.end_pass()

    def _contiguous_for(self, work: list[Work]) -> ContiguousKV | None:
        """Only from the second step of a batch on, since one that keeps changing gains nothing."""
        # A lone token before the last is one that recurrent layers are catching up on.
        decoding = [
            g for g, count, stop in work if count == 1 and g.logprobs and stop == len(g.ids)
        ]
        is_steady = len(decoding) == len(work) and decoding == self._decoded_last
        self._decoded_last = decoding
        if not (is_steady and self._contiguous and self._contiguous.steps_left):
            self._contiguous, paths = None, [g.slots[: len(g.path) - 1] for g in decoding]
            sees_all = not self._window or all(len(p) + STEPS <= self._window for p in paths)
            can_copy = is_steady and sees_all and self._keys.is_cpu
            if can_copy and worth_copying(paths, self._trie.capacity):
                self._contiguous = ContiguousKV(paths, self._keys, self._values)
        if self._contiguous:
            self._contiguous.begin_step()
        return self._contiguous

    def _sample(self, generations: list[Generation], sampling: Sampling) -> None:
        slots_B = [g.path[-1].slot for g in generations]
        slots_U = list(dict.fromkeys(slots_B))
        row_B = list(map(slots_U.index, slots_B))
        logits_UV = self._model.logits(self._hidden[slots_U])
        if not logits_UV.is_cuda:  # an NPU has no float64 to draw with
            logits_UV = logits_UV.cpu()
        logits_BV = logits_UV if len(slots_U) == len(slots_B) else logits_UV[row_B]
        logprobs_BV = logits_BV.log_softmax(1)
        if logprobs_BV[:, 0].isnan().any():  # a row is NaN as a whole
            raise FloatingPointError("the model's logits are not finite")
        probs_BV = distribution(logits_BV, sampling, [g.ids for g in generations])
        tokens_B = draw(probs_BV, [g.rng.random() for g in generations])
        logprobs_B = logprobs_BV.gather(1, tokens_B[:, None])[:, 0]
        for g, token, logprob in zip(
            generations, tokens_B.tolist(), logprobs_B.tolist(), strict=True
        ):
            g.ids.append(token)
            g.logprobs.append(logprob)
            if token in sampling.stop_ids or self._spells_stop_string(g):
                g.finish_reason = "stop"
            elif len(g.logprobs) == g.request.max_tokens:
                g.finish_reason = "length"
        self._counters.sampled_tokens += len(generations)

    def _spells_stop_string(self, generation: Generation) -> bool:
        stops = generation.request.sampling.stop_strings
        if not stops:
            return False
        # A token spells at least a byte; a few more cover decoders that trim their first token.
        reach = max(len(stop.encode()) for stop in stops) + 4
        tail = self._decode(generation.ids[-min(reach, len(generation.logprobs)) :])
        return any(stop in tail for stop in stops)
