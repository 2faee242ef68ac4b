"""Messages as a file of JSON lines."""

import hashlib
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from camshaft.common.credentials import scrub, scrub_settings
from camshaft.common.notices import notify
from camshaft.common.paths import local_path
from camshaft.sinks.appender import Appender
from camshaft.sinks.base import Message, Sink
from camshaft.sinks.incidents import identity, is_incident
from camshaft.sinks.pictures import draw_matrix
from camshaft.sinks.values import file_name, is_figure, read_file, render, shape_of

_METRIC_TOPICS = ("training_step", "training_metrics", "validation")


class JsonlSink(Sink):
    """Write each message as one line of JSON, with `topic`, `step`, `time` and the message's values by name.

    A line is handed to the system at once, so it survives a kill. A resumed run first cuts the lines after its step,
    so no step is there twice. Incidents are not cut. If the file belongs to another run, it is renamed to
    `metrics.1.jsonl`, `metrics.2.jsonl` and so on, with a notice.

    JSON has no numbers that are not finite, so those are the strings "NaN", "Infinity" and "-Infinity", which `float`
    reads. Pictures and published files go into `metrics_figures/` and `metrics_files/`, beside `metrics.jsonl`.

    Args:
        path: The file, on a mounted file system. Missing folders are made.

    Raises:
        ValueError: `path` is a folder, or a URL such as `s3://...`.

    Examples:
        >>> import json, pathlib
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import EventBus
        >>> from camshaft.sinks import JsonlSink
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(EventBus(JsonlSink("metrics.jsonl"))).run([(torch.ones(2, 4), torch.ones(2, 1))] * 20)
        >>> lines = map(json.loads, pathlib.Path("metrics.jsonl").read_text().splitlines())
        >>> [line["step"] for line in lines if line["topic"] == "training_step"]
        [10, 20]
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path("path", path).expanduser().absolute()
        if self.path.is_dir():
            raise ValueError(f"path must name a file, such as {self.path / 'metrics.jsonl'}, not a folder.")
        self._file: Appender | None = None
        self._first_step = 0
        #: By topic and name: the latest step and value that the file had when the run resumed.
        self._recorded: dict[tuple[str, str], tuple[int, Any]] = {}
        self._incidents: set[str] = set()

    def receive(self, message: Message) -> None:
        values = message.values
        if message.topic == "run_started":
            self._open(message)
            values = {**values, **{key: scrub_settings(values.get(key) or {}) for key in ("params", "tags")}}
        elif message.topic == "params" and "***" in str(hidden := scrub_settings(values)):
            values = hidden  # only where there is a secret, since scrubbing also flattens
        elif message.step <= self._first_step and message.topic in _METRIC_TOPICS:
            values = {k: v for k, v in values.items() if not self._is_repeat(message, k)}
            if not values:
                return
        elif is_incident(message.topic, values) and self._has_incident(message):
            return
        if self._file is None:
            raise RuntimeError("JsonlSink got a message outside a run. Send run_started first.")
        try:
            line: dict[str, Any] = {"topic": message.topic, "step": message.step, "time": message.time}
            for key, value in values.items():
                name = f"{message.topic}/{key}" if key in line else str(key)
                line |= {name: _plain(value)} if type(value) is float else self._entries(name, value)
            self._file.write(json.dumps(line).encode() + b"\n")
        finally:
            if message.topic == "run_ended":
                self._close()

    def _is_repeat(self, message: Message, name: str) -> bool:
        """A step has one training report, but may be evaluated again with another result."""
        step, value = self._recorded.get((message.topic, name), (None, None))
        return step == message.step and (message.topic == "training_step" or value == _plain(message.values[name]))

    def _has_incident(self, message: Message) -> bool:
        return identity(message.step, message.time, _plain(message.values)) in self._incidents

    def _open(self, start: Message) -> None:
        self._close()
        self._first_step, self._recorded, self._incidents = start.step, {}, set()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.is_file() and self.path.stat().st_size:
                self._make_room(start)
            self._file = Appender(self.path)
        except OSError as error:
            raise OSError(f"JsonlSink cannot write {self.path}: {error}. Give it another path.") from error

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _make_room(self, start: Message) -> None:
        path, rewound_from = self.path, start.values.get("rewound_from")
        own = start.values.get("run_id") if start.values.get("resumed") and not rewound_from else None
        ids = _run_ids(path)
        if own and ids[-1:] == [own]:
            self._cut_after(path, start.step, own=True)
            return
        names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        # The name is moved and the lines are copied, since the file may be a link to another run's.
        os.rename(path, aside)
        notify(f"{path} held an earlier run, which is now in {aside}.")
        if rewound_from in ids:
            shutil.copyfile(aside, path)
        elif own and (mine := _set_aside_log(path, own)):  # another run came between, such as a search for the rate
            os.rename(mine, path)
        else:
            return
        self._cut_after(path, start.step, own=bool(own))

    def _cut_after(self, path: Path, step: int, *, own: bool) -> None:
        # The lines that stay are mostly one stretch from the start, which needs no copy.
        stretch, scattered = 0, []
        offset = 0
        for end, line in _whole_lines(path):
            # What ended the last attempt, such as a hang, lies after its last checkpoint.
            if stays := own and is_incident(line.get("topic", ""), line):
                self._incidents.add(identity(line["step"], line.get("time", 0), line))
            if stays or (line and line["step"] <= step):
                if offset == stretch:
                    stretch = end
                else:  # a checkpoint is reported when its write ends, among later steps
                    scattered.append(json.dumps(line).encode() + b"\n")
                self._recorded |= {(line["topic"], name): (line["step"], value) for name, value in line.items()}
            offset = end
        with path.open("r+b") as file:
            file.truncate(stretch)
            file.seek(stretch)
            file.writelines(scattered)

    def _entries(self, name: str, value: Any) -> dict[str, Any]:
        if is_figure(value):
            return {name: self._save("figures", name, "png", render(value))}
        if file := read_file(value):
            return {name: self._save("files", name, *file)}
        if len(shape_of(value)) > 1:
            return {name: _plain(value), f"{name}/picture": self._save("figures", name, "png", draw_matrix(value))}
        return {name: _plain(value)}

    def _save(self, kind: str, name: str, suffix: str, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()[:16]
        relative = Path(f"{self.path.stem}_{kind}", f"{file_name(name)}-{digest}.{suffix}")
        (self.path.parent / relative.parent).mkdir(exist_ok=True)
        (self.path.parent / relative).write_bytes(data)
        return relative.as_posix()


def _run_ids(path: Path) -> list[str]:
    lines = (line for _, line in _whole_lines(path))
    return [line["run_id"] for line in lines if line.get("topic") == "run_started" and "run_id" in line]


def _set_aside_log(path: Path, run_id: str) -> Path | None:
    numbered = re.compile(rf"{re.escape(path.stem)}\.\d+{re.escape(path.suffix)}")
    logs = (each for each in path.parent.iterdir() if numbered.fullmatch(each.name) and each.is_file())
    return max((each for each in logs if _run_ids(each)[-1:] == [run_id]), key=os.path.getmtime, default=None)


def _whole_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's end and its object, which is empty for a torn line."""
    end = 0
    with path.open("rb") as file:
        for text in file:
            end += len(text)
            try:
                line = json.loads(text)
                whole = text.endswith(b"\n") and type(line["step"]) is int and type(line["topic"]) is str
            except (ValueError, TypeError, KeyError, RecursionError):
                whole = False
            yield end, line if whole else {}


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else _plain(float(value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return scrub(str(value))
