"""Where metrics go: `metrics.jsonl` and TensorBoard."""

import json
import math
import os

from torch.utils.tensorboard import SummaryWriter

from agentrl.config.schema import Recipe
from agentrl.run.folder import RunFolder
from agentrl.run.statistics import Evaluation, Metrics


class MetricsLog:
    def __init__(self, folder: RunFolder, resumed_step: int, recipe: Recipe) -> None:
        self._file = folder.metrics
        # TensorBoard then hides what an interrupted run logged for the steps that are played again.
        self._board = SummaryWriter(
            folder.tensorboard, purge_step=resumed_step and resumed_step + 1
        )

    def step(self, step: int, metrics: Metrics) -> None:
        finite = {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
        with self._file.open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._plot(step, finite)

    def evaluation(self, step: int, result: Evaluation) -> None:
        self._plot(step, {"eval/success": result["success"], "eval/reward": result["reward"]})

    def close(self) -> None:
        self._board.close()

    def _plot(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            if value is not None:
                self._board.add_scalar(name, value, step)
        self._board.flush()
