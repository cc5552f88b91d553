"""Where metrics go: `metrics.jsonl`, TensorBoard, the trackers, and the watch for trouble."""

import json
import logging
import math
import os

from agentrl.config.schema import Recipe
from agentrl.metrics.statistics import Evaluation
from agentrl.metrics.tensorboard import TensorBoardWriter
from agentrl.metrics.trackers import Trackers
from agentrl.metrics.warning_signs import WarningSigns
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import Metrics, SavedRun

_log = logging.getLogger(__name__)


class MetricsLog:
    def __init__(self, folder: RunFolder, resumed_step: int, recipe: Recipe) -> None:
        self._file = folder.metrics
        self._signs = WarningSigns(recipe)
        for step, metrics in SavedRun(folder).metrics().items():
            self._signs.after(step, metrics)
        self._tensorboard = TensorBoardWriter(folder.tensorboard, resumed_step and resumed_step + 1)
        self._trackers = Trackers(recipe, folder, resumed=resumed_step > 0)

    def step(self, step: int, metrics: Metrics) -> Metrics:
        """Returns the line."""
        finite = {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
        with self._file.open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._plot(step, finite)
        for warning in self._signs.after(step, finite):
            _log.warning("%s", warning)
        return {"step": step, **finite}

    def evaluation(self, step: int, result: Evaluation) -> None:
        self._plot(step, {"eval/success": result["success"], "eval/reward": result["reward"]})
        for kind, parts in {"mix": result["mix"], "roles": result.get("roles", {})}.items():
            for part, scores in parts.items():
                own = {"success": scores["success"], "reward": scores["reward"]}
                self._plot(step, {f"eval/{kind}/{part}/{name}": of for name, of in own.items()})

    def close(self) -> None:
        self._trackers.close()

    def _plot(self, step: int, metrics: Metrics) -> None:
        known = {name: value for name, value in metrics.items() if value is not None}
        self._tensorboard.plot(step, known)
        self._trackers.log(step, known)
