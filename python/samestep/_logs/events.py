"""TensorBoard event files."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_PREFIX = "events.out.tfevents."
# A record is an 8-byte length and its checksum, then an event and its checksum.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4


class EventFile:
    """One file, written in the caller's thread so that a failed write is seen at once."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # Readers take files in name order, and whole seconds are too coarse for a quick restart.
        self._records = RecordWriter((folder / f"{_PREFIX}{time.time_ns()}").open("xb"))
        self._write(file_version="brain.Event:2")
        # Tells a TensorBoard that is already running to forget this step and later ones.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._write(step=step, summary=Summary(value=values))

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def cut_events(folder: Path, step: int) -> None:
    """Drops the events after `step` from the files, since not every reader heeds a restart mark."""
    for path in folder.glob(f"{_PREFIX}*"):
        os.truncate(path, _bytes_through(path.read_bytes(), step))


def _bytes_through(data: bytes, step: int) -> int:
    start = 0
    while True:
        length = int.from_bytes(data[start : start + 8], "little")
        end = start + _HEADER_BYTES + length + _FOOTER_BYTES
        if length == 0 or end > len(data):
            return start
        try:
            if Event.FromString(data[start + _HEADER_BYTES : end - _FOOTER_BYTES]).step > step:
                return start
        except DecodeError:
            return start
        start = end
