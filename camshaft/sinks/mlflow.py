"""Messages as an MLflow run. This side only writes the spool; `delivery` sends it."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, Literal

from camshaft.common.credentials import scrub, scrub_settings, without_credentials
from camshaft.common.notices import notify
from camshaft.common.options import check_choice, check_flags, import_extra
from camshaft.common.paths import absolute, local_path
from camshaft.kit import Run
from camshaft.sinks.base import Message, Sink
from camshaft.sinks.delivery import destination, process
from camshaft.sinks.delivery.spool import DEFAULT_SPOOL, SpoolWriter
from camshaft.sinks.incidents import PREFIX, identity, is_incident, named_values
from camshaft.sinks.model.recipe import Recipe
from camshaft.sinks.model.source import check_factory
from camshaft.sinks.provenance import GitQuery, source_tags
from camshaft.sinks.system import SystemMonitor
from camshaft.sinks.values import encodable, sort_values, step_path

_CHORE_SECONDS = 1.0
_SAMPLE_SECONDS = 10.0
_LONGEST_REASON = 4000
_TICK_SECONDS = 0.0015  # MLflow's clock counts whole milliseconds


class MLflowSink(Sink):
    """Record a run in MLflow, without ever waiting for the server during training.

    The sink appends each message to files on disk, called the spool. A child process, the sender, passes the spool
    on to MLflow, so the training process never imports `mlflow`. Whatever has not arrived when the run ends stays
    in the spool, and the command `camshaft sync` sends it later. A resumed training continues its MLflow run.

    With `MLFLOW_RUN_ID` set, or inside `mlflow.start_run()`, the sink logs to that run, unless you give
    `parent_run_id`. A run that you opened with `mlflow.start_run()` is yours to end.

    Args:
        experiment: The experiment's name. The experiment is created if it is missing. By default,
            `MLFLOW_EXPERIMENT_ID` or `MLFLOW_EXPERIMENT_NAME` decides, or else the parent run's experiment is used,
            or else "Default". On Databricks, the name must be a path such as "/Shared/demo".
        tracking_uri: A server, such as "http://host:5000", or a database. The default is `MLFLOW_TRACKING_URI`, or
            else "sqlite:///mlflow.db". A plain folder is refused.
        run_name: The run's name in the UI. By default, MLflow makes one up.
        params: Settings of your own, such as `vars(args)`. They are logged beside the options that you chose for the
            optimizer and the handlers. A nested dict gives dotted names, such as "model.width".
        spool_dir: The local folder in which messages wait until they are sent.
        parent_run_id: The id of an MLflow run under which to nest this one.
        tags: Tags of your own, which are added to the run's.
        log_model: "best" or "last". When training finishes, that checkpoint becomes a logged model, which has its
            step's validation metrics and can be registered. This needs a `Checkpoint`, with a `score` for "best".
        system_metrics: Whether to log the machine's load as `system/...`, about every ten seconds. By default, this
            is on if psutil is installed, unless `MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING` is "false". Figures for GPUs
            need nvidia-ml-py.
        model_factory: A function or a class that builds the untrained model, or a `functools.partial` of one. Its
            code is logged with the weights, so that `mlflow.pyfunc.load_model` can predict. This needs `log_model`.

    Raises:
        ValueError: A name is empty or longer than 250 characters, `tracking_uri` is a folder or a database in memory,
            `spool_dir` is a URL, `log_model` is another word, or `model_factory` cannot be logged as code.
        TypeError: `params` or `tags` is not a dict, or `model_factory` is not a function or a class.
        ImportError: `system_metrics` is True, and psutil is not installed.
        OSError: The system is Windows.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import EventBus
        >>> from camshaft.sinks import MLflowSink
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> sink = MLflowSink("demo", "sqlite:///mlflow.db", params={"width": 4})
        >>> state = engine.attach(EventBus(sink)).run([(torch.ones(2, 4), torch.ones(2, 1))] * 10)
        >>> len(sink.run_id)
        32
    """

    def __init__(
        self,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        spool_dir: str | os.PathLike[str] = DEFAULT_SPOOL,
        parent_run_id: str | None = None,
        tags: Mapping[str, Any] | None = None,
        log_model: Literal["best", "last"] | None = None,
        system_metrics: bool | None = None,
        model_factory: Callable[[], Any] | None = None,
    ) -> None:
        if os.name != "posix":
            raise OSError("MLflowSink needs Linux or macOS. On Windows, use WSL or another sink.")
        names = {"experiment": experiment, "run_name": run_name, "parent_run_id": parent_run_id}
        for option, name in names.items():
            if name is not None and not (isinstance(name, str) and name.strip() and len(name) <= 250):
                raise ValueError(f"{option} must be text of 1 to 250 characters, not {name!r}.")
        for option, mapping in {"params": params, "tags": tags}.items():
            if mapping is not None and not isinstance(mapping, Mapping):
                raise TypeError(f"{option} must be a dict, such as vars(args), not {type(mapping).__name__}.")
        check_flags(system_metrics=system_metrics)
        if log_model is not None:
            check_choice("log_model", log_model, ("best", "last"))
        if model_factory is not None:
            if log_model is None:
                raise ValueError("model_factory needs weights to load. Pass log_model='best' or 'last' as well.")
            check_factory(model_factory)
        if tracking_uri is not None:
            destination.check_uri(tracking_uri)
        if system_metrics:
            import_extra("psutil", "system")
        self.spool_dir = local_path("spool_dir", spool_dir).expanduser().absolute()
        self._experiment, self._run_name, self._parent_run_id = experiment, run_name, parent_run_id
        self._tracking_uri = tracking_uri
        self._params, self._tags = dict(params or {}), dict(tags or {})
        self._log_model, self._model_factory = log_model, model_factory
        self._system_metrics = system_metrics
        self._recipe: Recipe | None = None
        self._run: _Run | None = None
        #: MLflow's ids for the latest run, and camshaft's own.
        self._ids: dict[str, str] = {}
        self._own_id: str | None = None
        self._setup: dict[str, tuple[str, str]] = {}

    @property
    def run_id(self) -> str | None:
        """MLflow's id of the current or the latest run.

        The id is None until the sender has reached MLflow, which takes a few seconds, and on every rank but the first.
        """
        return self._id("run_id")

    @property
    def model_uri(self) -> str | None:
        """The logged model as `models:/<id>`, to load or register. It is None until the model has arrived."""
        return self._id("model_uri")

    def _id(self, name: str) -> str | None:
        if self._run is not None:
            self._run.sender.attend()
            self._ids |= self._run.sender.ids
        return self._ids.get(name)

    def watch_model(self, run: Run, notes: dict[str, Any]) -> AbstractContextManager[None]:
        """Called by the bus as a run starts: check `model_factory`, and return a context that sees a real batch."""
        if self._model_factory is None:
            return nullcontext()
        self._recipe = Recipe(self._model_factory, run, notes)
        return self._recipe.watching()

    def receive(self, message: Message) -> None:
        run = self._run
        if message.topic == "run_started":
            self._start(message)
        elif run is None:
            raise RuntimeError("MLflowSink got a message outside a run. Send run_started first.")
        elif message.topic == "run_ended":
            self._run = None
            try:
                run.end(message, self._recipe)
            finally:
                self._ids |= run.sender.ids
        else:
            run.add(message)

    def _start(self, message: Message) -> None:
        if self._run is not None:
            self.receive(Message("run_ended", message.step, {"status": "KILLED", "reason": "replaced"}))
        if self._model_factory is not None and self._recipe is None:
            raise ValueError(
                "MLflowSink cannot check model_factory against the trained model, because the sink is not one of the "
                "EventBus's own. Give this sink to the EventBus itself, as in EventBus(MLflowSink(...))."
            )
        values = message.values
        uri = destination.choose_uri(self._tracking_uri)
        header = {
            "run_id": values["run_id"],
            "step": message.step,
            "time": message.time,
            "resumed": bool(values.get("resumed")),
            "rewound_from": values.get("rewound_from"),
            "tracking_uri": without_credentials(uri),
            "folder": os.getcwd(),
            "run_name": self._run_name,
            **destination.choose_run(uri, self._experiment, self._parent_run_id),
        }
        if values["run_id"] != self._own_id:
            self._own_id, self._ids, self._setup = values["run_id"], {}, {}
        monitor = self._monitor()
        try:
            spool = SpoolWriter(self.spool_dir, header)
        except OSError as error:
            raise OSError(f"MLflowSink cannot write its spool: {error}. Give another spool_dir.") from error
        description = {"mlflow.note.content": values["summary"]} if values.get("summary") else {}
        tags = {**source_tags(), **description, **(values.get("tags") or {}), **self._tags}
        spool.add_settings("tags", message.step, scrub_settings(tags))
        self._add_setup(spool, message)
        self._run = _Run(message, spool, process.sender_for(spool.path, uri), monitor, self._log_model)

    def _add_setup(self, spool: SpoolWriter, start: Message) -> None:
        """What the user chose becomes params. The whole list of options and the listeners become artifacts."""
        own, options = scrub_settings(self._params), scrub_settings(start.values.get("params") or {})
        defaults = scrub_settings(start.values.get("defaults") or {})
        defaults = {name: value for name, value in defaults.items() if name not in own}
        chosen = {name: value for name, value in options.items() if name not in defaults or value != defaults[name]}
        spool.add_settings("params", start.step, chosen | own, defaults)
        table = (start.values.get("description") or "").removeprefix("```text\n").removesuffix("```")
        setup = {"listeners": ("txt", scrub(table)), "options": ("json", json.dumps(options | own, indent=2))}
        if table and setup != self._setup:  # a `publish` after the run starts it again, with nothing changed
            self._setup = setup
            for name, (suffix, text) in setup.items():
                spool.add_file(f"setup/{step_path(name, start.step, suffix)}", encodable(text).encode())

    def _monitor(self) -> SystemMonitor | None:
        if self._system_metrics is None:
            if os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").lower() in ("false", "0"):
                return None
            if find_spec("psutil") is None:
                self._system_metrics = False
                notify("MLflow gets no system metrics. Run `pip install psutil`, or set system_metrics=False.")
                return None
        return None if self._system_metrics is False else SystemMonitor()


class _Run:
    """What the sink holds between a run's start and its end."""

    def __init__(
        self,
        start: Message,
        spool: SpoolWriter,
        sender: process.SenderProcess,
        monitor: SystemMonitor | None,
        log_model: str | None,
    ) -> None:
        self._spool, self.sender, self._monitor, self._log_model = spool, sender, monitor, log_model
        self._git = GitQuery()
        self._first_step = start.step
        self._step, self._time = start.step, start.time
        self._checkpoints: dict[str, str] = {}
        self._validated: set[str] = set()
        self._next_chores = start.time + _CHORE_SECONDS
        self._next_sample = start.time + _SAMPLE_SECONDS
        # A rerun may have nothing left to train or save, and still owes MLflow the model.
        if resumed_from := start.values.get("resumed_from"):
            self._add_checkpoint(Message("checkpoint", start.step, resumed_from))

    def add(self, message: Message) -> None:
        # Of two values at one step, MLflow shows the one with the later time.
        self._time = max(message.time, self._time + _TICK_SECONDS) if message.step == self._step else message.time
        self._step = message.step
        if is_incident(message.topic, message.values):
            self._add_incident(message)
            return  # it may come from a thread that must not wait for the chores
        if message.topic == "params":
            self._spool.add_settings("params", message.step, scrub_settings(message.values))
        elif message.topic == "checkpoint":
            self._add_checkpoint(message)
        elif not self._spool.add_numbers(message.step, self._time, message.values):
            self._add_mixed(message.step, message.values)
        if message.topic == "validation":
            self._validated.update(map(str, message.values))
        if message.time >= self._next_chores:
            self._next_chores = message.time + _CHORE_SECONDS
            self.sender.attend()
            self._observe(message, last=False)

    def end(self, message: Message, recipe: Recipe | None) -> None:
        urgent = bool(message.values.get("urgent"))
        status = message.values.get("status", "FINISHED")
        try:
            reason = scrub(str(message.values.get("reason") or ""))[:_LONGEST_REASON]
            trained = message.step > self._first_step
            model = self._model(trained) if status == "FINISHED" else None
            try:
                self._observe(message, last=True)
                if model is not None:
                    self._spool.add_model(sorted(self._validated), recipe.finish() if recipe else None)
            except KeyboardInterrupt:  # the model waits for a rerun, so that it is never logged without its code
                model, urgent = None, True
                raise
            finally:
                self._spool.add_end(message.step, message.time, status, reason, model)
            deadline = time.monotonic() + (0 if urgent else process.PATIENCE)
            while not self._spool.flush() and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            self._spool.close()
            self.sender.finish(urgent=urgent)

    def _observe(self, message: Message, *, last: bool) -> None:
        if tags := self._git.take(last_chance=last):
            self._spool.add_settings("tags", message.step, tags)
        if self._monitor and message.step > self._first_step and (last or message.time >= self._next_sample):
            self._next_sample = message.time + _SAMPLE_SECONDS
            self._spool.add_numbers(message.step, message.time, self._monitor.sample())

    def _add_checkpoint(self, message: Message) -> None:
        for which, key in (("last", "path"), ("best", "best")):
            if message.values.get(key):
                self._checkpoints[which] = absolute(os.fspath(message.values[key]))
        tags = {f"camshaft.checkpoint.{which}": path for which, path in self._checkpoints.items()}
        score = message.values.get("score")
        if score is not None and self._checkpoints.get("best") == self._checkpoints.get("last"):
            tags["camshaft.checkpoint.best_score"] = str(score)
        self._spool.add_settings("tags", message.step, tags)

    def _add_incident(self, message: Message) -> None:
        values = dict(named_values(message))
        text = encodable(scrub(values.pop(f"{PREFIX}{message.values['kind']}.text")))
        self._spool.add_file(f"{PREFIX}{identity(message.step, message.time, message.values)}.txt", text.encode())
        self._add_mixed(message.step, values)

    def _add_mixed(self, step: int, values: Mapping[str, Any]) -> None:
        contents = sort_values(values)
        self._spool.add_numbers(step, self._time, contents.numbers)
        files = {
            "figures": {name: ("png", png) for name, png in contents.figures.items()},
            "text": {name: ("txt", scrub(text).encode()) for name, text in contents.texts.items()},
            "histograms": {name: ("json", json.dumps(each).encode()) for name, each in contents.histograms.items()},
            "matrices": {name: ("json", json.dumps(each).encode()) for name, each in contents.matrices.items()},
            "files": contents.files,
        }
        for folder, by_name in files.items():
            for name, (suffix, data) in by_name.items():
                self._spool.add_file(f"{folder}/{step_path(name, step, suffix)}", data)

    def _model(self, trained: bool) -> str | None:
        if self._log_model is None:
            return None
        if self._log_model not in self._checkpoints and (trained or self._checkpoints):
            remedy = "Checkpoint(..., score=...)" if self._log_model == "best" else "a Checkpoint"
            notify(f"MLflow gets no model: there is no {self._log_model} checkpoint. Attach {remedy}.")
        return self._checkpoints.get(self._log_model)
