"""TensorBoard's event files, written without TensorFlow."""

import io
import os
import time
from collections.abc import Mapping

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from mtf_embed import files

_FLUSH_SECONDS = 30


class SummaryWriter:
    def __init__(self, directory: str) -> None:
        self._directory, self._path = directory, ""
        self._events: list[Event] = []

    def add_scalars(self, step: int, group: str, scalars: Mapping[str, float]) -> None:
        values = [{"tag": f"{group}/{name}", "simple_value": x} for name, x in scalars.items()]
        self._events.append(Event(wall_time=time.time(), step=step, summary={"value": values}))
        if time.time() - self._events[0].wall_time > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        events, self._events = self._events, []
        if not events:
            return
        # A bucket can't append, so there each flush has a file of its own.
        is_new_file = not self._path or files.is_url(self._path)
        if is_new_file:
            files.make_directory(self._directory)
            self._path = os.path.join(self._directory, f"events.out.tfevents.{time.time():.6f}")
            events.insert(0, Event(wall_time=events[0].wall_time, file_version="brain.Event:2"))
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        with files.get_file_system(self._path).open(
            self._path, "xb" if is_new_file else "ab"
        ) as file:
            file.write(records.getvalue())
