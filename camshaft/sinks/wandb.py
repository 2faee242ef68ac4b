"""Messages as a Weights & Biases run."""

import glob
import html
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from camshaft.common.credentials import scrub, scrub_settings
from camshaft.common.notices import notify
from camshaft.common.options import import_extra
from camshaft.common.paths import local_path
from camshaft.sinks.base import Message, Sink
from camshaft.sinks.incidents import named_values
from camshaft.sinks.values import encodable, sort_values, step_path

# W&B's own step must grow with each call and across resumes, or it drops the values. Ours is a metric.
_AXIS = "trainer/step"
_PATIENCE, _URGENT_PATIENCE = 60.0, 2.0
_MOST_BINS = 512


class WandbSink(Sink):
    """Log to Weights & Biases. A resumed training continues the same W&B run.

    Charts use `trainer/step` as their x axis. W&B cannot forget points, so the steps that a killed run repeats appear
    twice. The end of a run waits up to a minute for the upload, or 2 seconds after Ctrl-C. This sink has been tested
    in offline mode only.

    Args:
        project: The W&B project. The default is W&B's own choice.
        run_name: The run's name in W&B.
        params: Settings of your own, which are added to the run's config.
        **options: Further arguments of `wandb.init`, such as `entity`, `dir` or `mode="offline"`.

    Raises:
        ImportError: The `wandb` extra is not installed.
        ValueError: `options` has `id`, `resume`, `reinit`, `name` or `config`, which the sink sets, or `dir` is a URL.

    Examples:
        >>> from camshaft.handlers import EventBus
        >>> from camshaft.sinks import WandbSink
        >>> bus = EventBus(WandbSink("demo", params={"width": 4}, mode="offline"))
        >>> [type(sink).__name__ for sink in bus.sinks]
        ['WandbSink']
    """

    def __init__(
        self,
        project: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if taken := sorted({"id", "resume", "reinit", "name", "config"} & options.keys()):
            raise ValueError(
                f"WandbSink sets {', '.join(taken)} itself. Name the run with run_name= and describe it "
                "with params=; it resumes when the training does."
            )
        if options.get("dir") is not None:
            local_path("dir", options["dir"])
        self._wandb = import_extra("wandb", "wandb")
        self._options = {"project": project, "name": run_name, **options}
        self._params = dict(params or {})
        self._run: Any = None

    def receive(self, message: Message) -> None:
        values = message.values
        if message.topic == "run_started":
            self._open(message)
        elif self._run is None:
            raise RuntimeError("WandbSink got a message outside a run. Send run_started first.")
        elif message.topic == "params":
            self._run.config.update(scrub_settings(values), allow_val_change=True)
        elif message.topic == "checkpoint":
            self._run.summary.update(scrub_settings({"checkpoint": values}))
        elif message.topic == "run_ended":
            self._close(values)
        else:
            self._log(message)

    def _open(self, start: Message) -> None:
        # Capturing the console would fight the progress bar, and upload what it shows.
        options = {"settings": {"console": "off"}, **self._options}
        self._run = self._wandb.init(id=start.values["run_id"], resume="allow", reinit="create_new", **options)
        params = {**(start.values.get("params") or {}), **self._params}
        if rewound_from := start.values.get("rewound_from"):
            params["rewound_from"] = rewound_from
        self._run.config.update(scrub_settings(params), allow_val_change=True)
        self._run.define_metric("*", step_metric=_AXIS)

    def _log(self, message: Message) -> None:
        contents = sort_values(named_values(message))
        row: dict[str, Any] = dict(contents.numbers)
        for name, counts in contents.histograms.items():
            bins = (counts, [i - 0.5 for i in range(len(counts) + 1)])
            row[name] = self._wandb.Histogram(np_histogram=bins) if len(counts) <= _MOST_BINS else counts
        for name, text in contents.texts.items():
            row[name] = self._wandb.Html(f"<pre>{html.escape(scrub(text))}</pre>", data_is_not_path=True)
        for name, (suffix, data) in contents.files.items():
            row[name] = f"files/{step_path(name, message.step, suffix)}"
            copy = Path(self._run.dir, row[name])
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
            self._run.save(glob.escape(str(copy)), base_path=self._run.dir, policy="now")
        if not contents.figures:
            self._run.log({**row, _AXIS: message.step})
            return
        with tempfile.TemporaryDirectory() as folder:
            for number, (name, png) in enumerate(contents.figures.items()):
                path = Path(folder, f"{number}.png")
                path.write_bytes(png)
                row[name] = self._wandb.Image(str(path))
            self._run.log({**row, _AXIS: message.step})

    def _close(self, ending: Mapping[str, Any]) -> None:
        run, self._run = self._run, None
        status = ending.get("status")
        run.summary.update({"status": status, "stop_reason": encodable(scrub(ending.get("reason") or ""))})
        # finish() waits for as long as the server is away.
        finishing = threading.Thread(target=run.finish, args=(0 if status == "FINISHED" else 1,), daemon=True)
        folder = Path(run.dir).parent
        finishing.start()
        finishing.join(_URGENT_PATIENCE if ending.get("urgent") else _PATIENCE)
        if finishing.is_alive():
            notify(f"W&B has not finished uploading. `wandb sync` sends the rest from {folder}.")
