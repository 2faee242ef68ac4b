"""Messages as TensorBoard event files."""

import json
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from camshaft.common.credentials import scrub, scrub_settings
from camshaft.common.options import import_extra
from camshaft.common.paths import local_path
from camshaft.sinks.base import Message, Sink
from camshaft.sinks.incidents import NEVER_REPEATED, is_incident, named_values
from camshaft.sinks.values import encodable, file_name, sort_values, step_path

#: In a run's folder: the incidents that a resumed run will not meet again.
_KEPT = "incidents.jsonl"


class TensorBoardSink(Sink):
    """Write each run to `directory/<run id>`, to be viewed with `tensorboard --logdir directory`.

    A resumed run continues in its folder, and TensorBoard drops the steps that the run repeats. A hang or a restart
    in those steps stays, since the sink writes it again from `incidents.jsonl` in the run's folder.

    The params, the table of listeners and the reason why the run ended are in the Text tab, under `run/`. Published
    files are copied to `files/` in the run's folder, and a PNG among them is shown as an image.

    Args:
        directory: The folder for all runs, on a mounted file system.

    Raises:
        ImportError: The `tensorboard` extra is not installed.
        ValueError: `directory` is a URL such as `s3://...`.

    Examples:
        >>> import glob
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import EventBus
        >>> from camshaft.sinks import TensorBoardSink
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(EventBus(TensorBoardSink("board"))).run([(torch.ones(2, 4), torch.ones(2, 1))] * 20)
        >>> len(glob.glob("board/*/events.out.tfevents.*"))
        1
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        import_extra("tensorboard", "tensorboard")
        self.directory = local_path("directory", directory).expanduser().absolute()
        self._writer: Any = None

    def receive(self, message: Message) -> None:
        if message.topic == "run_started":
            self._open(message)
        elif self._writer is None:
            raise RuntimeError("TensorBoardSink got a message outside a run. Send run_started first.")
        elif message.topic == "checkpoint":
            self._writer.flush()  # a resumed run will not repeat the steps so far
        elif message.topic == "run_ended":
            try:
                ending = f"{message.values.get('status')}: {message.values.get('reason') or ''}"
                self._add_text("run/end", ending, message)
            finally:
                self._close()
        else:
            self._add_values(message)
            if message.topic == "incident":  # the process may be about to end
                self._writer.flush()
            if is_incident(message.topic, message.values) and message.values["kind"] in NEVER_REPEATED:
                self._keep(message)

    def _open(self, start: Message) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._close()
        folder = self.directory / file_name(start.values["run_id"])
        purge_step = start.step + 1 if start.values.get("resumed") else None
        self._writer = SummaryWriter(str(folder), purge_step=purge_step, max_queue=1000, flush_secs=5)
        params = scrub_settings(start.values.get("params") or {})
        self._add_text("run/params", json.dumps(params, indent=2), start)
        if description := start.values.get("description"):
            self._writer.add_text("run/description", encodable(scrub(description)), start.step, start.time)
        if purge_step is not None:
            self._restore(folder / _KEPT, purge_step)

    def _keep(self, incident: Message) -> None:
        contents = sort_values(named_values(incident))
        values = contents.numbers | {name: scrub(text) for name, text in contents.texts.items()}
        with Path(self._writer.get_logdir(), _KEPT).open("a") as file:
            file.write("\n" + json.dumps([incident.step, values, incident.time]))  # the last line may be torn

    def _restore(self, kept: Path, purge_step: int) -> None:
        """A hang comes after the last checkpoint, so TensorBoard would forget it along with the repeated steps."""
        for line in kept.read_bytes().splitlines() if kept.exists() else ():
            with suppress(ValueError):
                step, values, time = json.loads(line)
                if step >= purge_step:
                    self._add_values(Message("kept", step, values, time))

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _add_values(self, message: Message) -> None:
        contents = sort_values(named_values(message))
        for name, number in contents.numbers.items():
            self._writer.add_scalar(encodable(name), number, message.step, message.time)
        for name, text in contents.texts.items():
            self._add_text(encodable(name), text, message)
        for name, counts in contents.histograms.items():
            self._add_histogram(encodable(name), counts, message)
        for name, image in contents.figures.items():
            self._add_png(encodable(name), image, message)
        for name, (suffix, data) in contents.files.items():
            self._add_file(encodable(name), suffix, data, message)

    def _add_file(self, name: str, suffix: str, data: bytes, message: Message) -> None:
        """An event file cannot hold a file, so a copy lies beside it."""
        copy = Path(self._writer.get_logdir(), "files", step_path(name, message.step, suffix))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)
        if data.startswith(b"\x89PNG"):
            self._add_png(name, data, message)
        else:
            self._add_text(name, str(copy), message)

    def _add_text(self, name: str, text: str, message: Message) -> None:
        # TensorBoard renders Markdown, in which an indented block is shown as it is.
        block = "\n".join(f"    {line}" for line in encodable(scrub(text)).splitlines())
        self._writer.add_text(name, block, message.step, message.time)

    def _add_histogram(self, name: str, counts: list[float], message: Message) -> None:
        self._writer.add_histogram_raw(
            name,
            min=-0.5,
            max=len(counts) - 0.5,
            num=sum(counts),
            sum=sum(i * count for i, count in enumerate(counts)),
            sum_squares=sum(i * i * count for i, count in enumerate(counts)),
            bucket_limits=[i + 0.5 for i in range(len(counts))],
            bucket_counts=counts,
            global_step=message.step,
            walltime=message.time,
        )

    def _add_png(self, name: str, png: bytes, message: Message) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        width, height = struct.unpack_from(">II", png, 16)
        image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        summary = Summary(value=[Summary.Value(tag=name, image=image)])
        self._writer.file_writer.add_summary(summary, message.step, message.time)
