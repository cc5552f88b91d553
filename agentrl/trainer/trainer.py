"""The update. It knows no estimator: each token comes with an advantage and a weight."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from agentrl.config.training import LossConfig, TrainerConfig
from agentrl.episode import Group
from agentrl.model.decoder import Decoder
from agentrl.trainer.head import Scores, score
from agentrl.trainer.losses import Tokens, likelihood_loss, policy_loss
from agentrl.trainer.optimizer import Optimizer
from agentrl.trainer.packing import MicroBatch, micro_batches
from agentrl.trainer.report import UpdateReport
from agentrl.trainer.rows import Floats, Row, mini_batch, row_of

_LEAST_DEFAULT_TOKENS = 1024


class Trainer:
    def __init__(
        self,
        model: Decoder,
        config: TrainerConfig,
        loss: LossConfig | None,
        temperature: float = 1.0,
        reference: Decoder | None = None,
    ) -> None:
        """With `loss` None it maximizes the replies' likelihood, which is SFT."""
        self.optimizer = Optimizer(model.weights(), config)
        self._model = model
        self._config = config
        self._loss = loss
        self._temperature = temperature
        self.reference = reference

    def update(self, groups: Sequence[Group], lr: float) -> UpdateReport:
        """One training step: an optimizer step for each mini-batch of each pass."""
        report = UpdateReport()
        size = self._config.mini_batch_tasks or max(len(groups), 1)
        needs_advantage = self._loss is not None and not (self._loss.kl or self._loss.entropy)
        batches = [
            mini_batch(groups[start : start + size], needs_advantage)
            for start in range(0, len(groups), size)
        ]
        report.counters.skipped_rows = sum(batch.skipped_rows for batch in batches)
        trained = [batch.rows for batch in batches if batch.rows]
        if self._loss is not None:
            self._score_before_updating(trained, groups, report)
        for rows in trained * self._config.passes:
            self.accumulate_gradient(rows, report)
            report.grad_norms.append(norm := self.optimizer.step(lr))
            if np.isfinite(norm):
                report.counters.updates += 1
            else:
                report.counters.nonfinite_updates += 1
        return report

    def accumulate_gradient(self, rows: Sequence[Row], report: UpdateReport) -> None:
        total, counters = 0.0, report.counters
        for batch in self._pack(rows):
            with_entropy = self._loss is not None and self._loss.entropy > 0
            scores = score(self._model, batch, self._temperature, with_entropy)
            self._record_old_logprobs(batch, scores, report)
            references = [row.reference_logprobs for row in batch.rows]
            tokens = Tokens(
                logprobs=scores.logprobs,
                entropy=scores.entropy,
                advantages=_joined([row.advantages for row in batch.rows]),
                old_logprobs=_joined([row.old_logprobs for row in batch.rows]),
                reference_logprobs=None if references[0] is None else _joined(references),
            )
            loss = (
                likelihood_loss(tokens) if self._loss is None else policy_loss(tokens, self._loss)
            )
            weighted = (loss.values * _joined([row.weights for row in batch.rows])).sum()
            weighted.backward()

            total += weighted.item()
            for name, values in {"entropy": scores.entropy, **loss.metrics}.items():
                report.token_sums[name] += values.sum().item()
            counters.micro_batches += 1
            counters.rows += len(batch.rows)
            counters.row_tokens += sum(len(row.ids) - 1 for row in batch.rows)
            counters.forward_tokens += len(batch.tokens)
            counters.trained_tokens += len(batch.labels)
            counters.head_positions += len(np.unique(batch.nodes))
        report.losses.append(total)

    @torch.no_grad()
    def _score_before_updating(
        self, trained: list[list[Row]], groups: Sequence[Group], report: UpdateReport
    ) -> None:
        """The passes without gradients, each only where something needs it."""
        # The first mini-batch is trained on the old weights, so it scores itself.
        unscored = [row for rows in trained[1:] for row in rows]
        if not trained:  # nothing to train, but the gap to the engine is measured on every step
            first_turns = [ep.turns[0] for group in groups for ep in group if ep.turns]
            unscored = [row_of([turn], weight=0.0) for turn in first_turns[:1]]
        for batch in self._pack(unscored):
            self._record_old_logprobs(batch, score(self._model, batch, self._temperature), report)
            report.counters.scored_tokens += len(batch.tokens)
        if self.reference is not None:
            for batch in self._pack([row for rows in trained for row in rows]):
                logprobs = score(self.reference, batch, self._temperature).logprobs
                for row, values in zip(batch.rows, _by_row(batch, logprobs), strict=True):
                    row.reference_logprobs = values
                report.counters.scored_tokens += len(batch.tokens)

    def _record_old_logprobs(self, batch: MicroBatch, scores: Scores, report: UpdateReport) -> None:
        """A row's first scores are always those of the weights that sampled it."""
        tempered, plain = _by_row(batch, scores.logprobs), _by_row(batch, scores.plain_logprobs)
        for row, old, comparable in zip(batch.rows, tempered, plain, strict=True):
            if row.old_logprobs is None:
                row.old_logprobs = old
                if row.engine_logprobs is not None:
                    report.logprob_gaps += np.abs(comparable - row.engine_logprobs).tolist()

    def _pack(self, rows: Sequence[Row]) -> Iterator[MicroBatch]:
        # With room for two rows, the longest still shares its prefix with its group.
        default = max([_LEAST_DEFAULT_TOKENS, *(2 * len(row.ids) for row in rows)])
        tokens = self._config.micro_batch_tokens or default
        return micro_batches(rows, tokens, self._config.share_prefixes)


def _joined(arrays: Sequence[Floats | None]) -> Tensor:
    return torch.cat([torch.from_numpy(array) for array in arrays])


def _by_row(batch: MicroBatch, values: Tensor) -> list[Floats]:
    return [part.numpy() for part in values.detach().split([len(r.targets) for r in batch.rows])]
