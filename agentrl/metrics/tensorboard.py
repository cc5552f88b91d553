"""TensorBoard's event file. Its own writer's thread would end in a traceback on a full disk."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoardWriter:
    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        seconds, rest = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{rest:09d}"  # read in order of name
        self._append(step=first_step, file_version="brain.Event:2")
        # TensorBoard then hides what an interrupted run logged for the steps that are played again.
        self._append(step=first_step, session_log={"status": SessionLog.START})

    def plot(self, step: int, values: Mapping[str, float]) -> None:
        points = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._append(step=step, summary={"value": points})

    def _append(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
