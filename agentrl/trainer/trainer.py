"""The update. It knows no estimator: each token comes with an advantage and a weight."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agentrl.config.loss import LossConfig
from agentrl.config.training import TrainerConfig
from agentrl.engines.protocol import PLAIN, Sampling
from agentrl.episode import Group
from agentrl.model.decoder import Decoder
from agentrl.model.devices.backend import wait_for
from agentrl.model.devices.matmul_rate import matmul_rate
from agentrl.trainer.balancing import RankBatches, rank_batches
from agentrl.trainer.head import Scores, score
from agentrl.trainer.losses import PolicyLoss, likelihood_loss
from agentrl.trainer.operations import Operations
from agentrl.trainer.optimizer import Optimizer
from agentrl.trainer.packing import MicroBatch, by_row
from agentrl.trainer.replaying import RoutingReplay
from agentrl.trainer.report import Tally, UpdateReport
from agentrl.trainer.rows import Row, mini_batch, row_of, turns_by_row
from agentrl.trainer.split_episodes import SplitEpisodes
from agentrl.trainer.tokens import Tokens
from agentrl.trainer.truncation import KeptTokens

ModelAtHand = Callable[[], AbstractContextManager[Decoder]]
"""Within it, the model is on its device."""


class Trainer:
    def __init__(
        self,
        model: Decoder,
        config: TrainerConfig,
        loss: LossConfig | None,
        sampling: Sampling = PLAIN,
        reference: ModelAtHand | None = None,
        max_gap: float = np.inf,
    ) -> None:
        """With `loss` None it maximizes the replies' likelihood, which is SFT."""
        self.optimizer = Optimizer(model, config)
        self._model, self._config, self._loss = model, config, loss
        self._objective = likelihood_loss if loss is None else PolicyLoss(loss)
        self._sampling, self._reference, self._max_gap = sampling, reference, max_gap
        self._version = 0
        self._kept: dict[Row, KeptTokens] = {}  # by a micro-batch's first row
        self._operations = Operations.of(model.family, model.module)
        self._rate = matmul_rate(model.device, model.build.compute_dtype)
        self._replay = RoutingReplay(model, config.replay_routing and loss is not None)

    def update(self, groups: Sequence[Group], lr: float, version: int = 0) -> UpdateReport:
        """An optimizer step for each mini-batch of each pass. The weights are `version` now."""
        self._version, self._kept, report = version, {}, UpdateReport()
        started = time.monotonic()
        size = self._config.mini_batch_tasks or max(len(groups), 1)
        batches = [
            mini_batch(groups[start : start + size], self._loss)
            for start in range(0, len(groups), size)
        ]
        planned = [self._batches(batch.rows) for batch in batches if batch.rows]
        if self._loss is not None:
            report.total = self._score_before_updating(planned, groups)
        report.counters.skipped_rows = sum(batch.skipped_rows for batch in batches)
        report.gap_too_wide = not planned and (report.total.gap or 0) > self._max_gap
        for number, rows in enumerate(planned * self._config.passes):
            tally = self._accumulate_gradient(rows, weights_moved=number > 0)
            report.total = Tally.sum_of([report.total, tally])
            report.losses.append(tally.loss)
            if number == 0 and (report.total.gap or 0) > self._max_gap:
                report.gap_too_wide = True
                self.optimizer.clear()
                break
            guard = self._loss and self._loss.ratio_guard
            if guard and tally.token_mean("ratio") > guard:
                report.counters.guarded_updates += 1
                self.optimizer.clear()
                continue
            report.grad_norms.append(norm := self.optimizer.step(lr))
            if np.isfinite(norm):
                report.counters.updates += 1
            else:
                report.counters.nonfinite_updates += 1
        report.routing = self._replay.take_shares()
        wait_for(self._model.device)
        device_seconds = (time.monotonic() - started) * self._model.mesh.degrees.ranks
        report.flops = report.counters.operations / device_seconds
        report.mfu = report.flops / self._rate
        return report

    def _accumulate_gradient(self, rows: RankBatches[Row], weights_moved: bool) -> Tally:
        tally, loss, split = Tally(), self._loss, None
        # Until the weights move, every part of an episode has GSPO's ratio of 1.
        if loss and loss.sequence_unit == "episode" and (weights_moved or loss.is_users_own):
            split = SplitEpisodes(rows, partial(self._tokens_ahead, tally), self._model.mesh)
        for batch in rows:
            with self._replay.of(batch):
                scores = self._score_policy(batch, _needs_entropy_gradient(loss))
                if not batch.rows:  # a filler, so that this rank meets the others in every layer
                    scores.logprobs.sum().backward()
                    continue
                self._record_old_logprobs(batch, scores, tally)
                tokens = self._tokens(batch, scores).joined(split.rest_of(batch) if split else [])
                result, own = self._objective(tokens), slice(len(batch.labels))
                weighted = result.values * tokens.weights
                weighted.sum().backward()
            if self._config.passes == 1:
                self._kept.pop(batch.rows[0], None)

            tally.loss += weighted[own].sum().item()
            for name, values in {"entropy": scores.entropy, **result.metrics}.items():
                tally.token_sums[name] = tally.token_sums.get(name, 0) + values[own].sum().item()
            counters = tally.counters
            counters.micro_batches += 1
            counters.rows += len(batch.rows)
            counters.row_tokens += sum(len(row.ids) - 1 for row in batch.rows)
            counters.forward_tokens += len(batch.tokens)
            counters.trained_tokens += len(batch.labels)
            counters.head_positions += len(np.unique(batch.nodes))
            counters.operations += self._operations.in_pass(batch, True, bool(self._config.lora))
        return Tally.sum_of(self._model.mesh.from_data_ranks(tally))

    def _tokens_ahead(self, tally: Tally, batch: MicroBatch[Row]) -> Tokens | None:
        scores = self._score_ahead(batch, tally)
        return self._tokens(batch, scores) if batch.rows else None

    def _score_ahead(self, batch: MicroBatch[Row], tally: Tally) -> Scores:
        with self._replay.of(batch):
            scores = self._score_policy(self._counted(batch, tally))
        self._record_old_logprobs(batch, scores, tally)
        return scores

    def _tokens(self, batch: MicroBatch[Row], scores: Scores) -> Tokens:
        def optional(arrays: list[NDArray[Any] | None]) -> Tensor | None:
            return None if any(array is None for array in arrays) else self._joined(arrays)

        episodes = [np.full(len(row.targets), row.episode) for row in batch.rows]
        return Tokens(
            ids=self._joined([batch.labels], torch.int64),
            turns=self._joined([row.turns for row in batch.rows], torch.int64),
            episodes=self._joined(episodes, torch.int64),
            weights=self._joined([row.weights for row in batch.rows]),
            logprobs=scores.logprobs,
            entropy=scores.entropy,
            advantages=self._joined([row.advantages for row in batch.rows]),
            old_logprobs=self._joined([row.old_logprobs for row in batch.rows]),
            reference_logprobs=optional([row.reference_logprobs for row in batch.rows]),
            sequence=None if self._loss is None else self._loss.sequence_unit,
            engine_log_ratio=optional([row.engine_log_ratio for row in batch.rows]),
            whole_logprobs=scores.whole_logprobs,
            columns={
                name: self._joined([row.columns[name] for row in batch.rows])
                for name in batch.rows[0].columns
            },
        )

    @torch.no_grad()
    def _score_before_updating(
        self, planned: list[RankBatches[Row]], groups: Sequence[Group]
    ) -> Tally:
        """The passes without gradients, each only where something needs it."""
        assert self._loss is not None
        # The first mini-batch is trained on the old weights, so it scores itself.
        tally, unscored = Tally(), planned[1:]
        if not planned:  # nothing to train, but the gap to the engine is measured on every step
            first = islice((row for group in groups for ep in group for row in turns_by_row(ep)), 1)
            unscored = [self._batches([row_of(ids, turns[:1]) for ids, turns in first])]
        for batch in (batch for rows in unscored for batch in rows):
            self._score_ahead(batch, tally)
        if self._reference is not None and self._loss.kl_in == "loss":
            self._score_reference(planned, tally)
        return Tally.sum_of(self._model.mesh.from_data_ranks(tally))

    def _score_reference(self, planned: list[RankBatches[Row]], tally: Tally) -> None:
        assert self._reference is not None
        with self._reference() as reference:
            for batch in (batch for rows in planned for batch in rows):
                scores = score(reference, self._counted(batch, tally), self._sampling.temperature)
                for row, logprobs in by_row(batch, scores.logprobs):
                    row.reference_logprobs = logprobs

    def _score_policy(self, batch: MicroBatch[Row], entropy_gradient: bool = False) -> Scores:
        sampling, kept = self._sampling, None
        if sampling.truncates and batch.rows:
            kept = self._kept.setdefault(batch.rows[0], KeptTokens(sampling))
        is_compared = any(row.engine_drawn_logprobs is not None for row in batch.rows)
        drawn_as = sampling if is_compared else None
        return score(self._model, batch, sampling.temperature, entropy_gradient, kept, drawn_as)

    def _record_old_logprobs(self, batch: MicroBatch[Row], scores: Scores, tally: Tally) -> None:
        """A row's first scores are always those of the step's starting weights."""
        columns = scores.logprobs, scores.plain_logprobs, scores.drawn_logprobs
        by_rows = (by_row(batch, column) for column in columns)
        for (row, old), (_, plain), (_, drawn) in zip(*by_rows, strict=True):
            if row.old_logprobs is not None:
                continue
            row.old_logprobs = old
            if row.engine_logprobs is not None:
                row.engine_log_ratio = plain - row.engine_logprobs
                gaps = np.abs(row.engine_log_ratio[row.versions == self._version])
                tally.gap_tokens += len(gaps)
                tally.gap_sum += float(gaps.sum())
                tally.gap_max = max(tally.gap_max, float(gaps.max(initial=0)))
            if row.engine_drawn_logprobs is not None:
                row.engine_log_ratio = drawn - row.engine_drawn_logprobs

    def _batches(self, rows: Sequence[Row]) -> RankBatches[Row]:
        return rank_batches(rows, self._model, self._config)

    def _joined(self, arrays: Sequence[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(np.concatenate(arrays), dtype=dtype, device=self._model.device)

    def _counted(self, batch: MicroBatch[Row], tally: Tally) -> MicroBatch[Row]:
        if batch.rows:
            tally.counters.scored_tokens += len(batch.tokens)
            tally.counters.operations += self._operations.in_pass(batch, backward=False)
        return batch


def _needs_entropy_gradient(loss: LossConfig | None) -> bool:
    return loss is not None and (loss.entropy > 0 or loss.is_users_own)
