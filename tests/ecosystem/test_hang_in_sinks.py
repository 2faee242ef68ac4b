"""A real hang with `abort=True`, judged by what the console, MLflow and W&B are left with."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

from camshaft import Events
from camshaft.handlers import EventBus, Watchdog
from camshaft.handlers.event_bus import dispatch
from camshaft.handlers.watchdog import watch
from camshaft.kit import note_progress
from camshaft.sinks import ConsoleSink, MLflowSink, WandbSink
from tests.distributed.harness import environment
from tests.support import gradients, weight_engine

URI, REASON = "sqlite:///store.db", "the run hung, and Watchdog ended it"


def skip_and_hang():
    mlflow, is_stuck = MLflowSink("e", URI, system_metrics=False), threading.Event()
    bus = EventBus(ConsoleSink(), mlflow, WandbSink("tests", mode="offline"))
    engine, _ = weight_engine(bus, Watchdog(0.5, abort=True))
    dispatch.PATIENCE = watch._PATIENCE_SECONDS = 60  # noqa: SLF001  (for a loaded machine)

    @engine.on(Events.GRADIENTS_READY)
    def skip():
        if engine.state.iteration == 2:
            engine.state.window.skip("it overflowed")

    def allow_a_slow_start():
        while not is_stuck.wait(0.02):
            note_progress()

    @engine.on(Events.OPTIMIZER_STEPPED(once=3))
    def upload():
        while mlflow.run_id is None:
            time.sleep(0.1)
        is_stuck.set()
        threading.Event().wait()

    threading.Thread(target=allow_a_slow_start, daemon=True).start()
    engine.run([gradients(1)] * 5)


def test_it_is_on_the_console_once_and_in_mlflow_and_wandb():
    from mlflow import MlflowClient

    from tests.sinks.server import artifact, history
    from tests.sinks.test_extras import wandb_records

    folders = {f"WANDB_{name}_DIR": str(Path("home").absolute()) for name in ("CACHE", "CONFIG", "DATA")}
    # The sender holds the pipe too, so this returns when it has ended.
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 120}
    job = subprocess.run([sys.executable, "-m", __name__], env=environment() | folders, **options)
    assert job.returncode == 124 and job.stdout.count("has made no progress") == 1, job.stdout

    client = MlflowClient(f"sqlite:///{Path('store.db').absolute()}")
    [run] = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert (run.info.status, run.data.tags["camshaft.stop_reason"]) == ("KILLED", REASON)
    assert history(client, run, "incidents/hang") == [(3, 1)]
    skip, hang = (artifact(client, run, f.path).decode() for f in client.list_artifacts(run.info.run_id, "incidents"))
    assert "it overflowed" in skip and "upload, a listener of OPTIMIZER_STEPPED" in hang and hang in job.stdout

    [file] = Path("wandb").glob("offline-run-*/*.wandb")
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(file)
    ]
    for kind, step, words in (("skip", 2, "it overflowed"), ("hang", 3, "has made no progress")):
        [row] = [row for row in rows if f"incidents/{kind}.text.path" in row]
        assert (row["trainer/step"], row[f"incidents/{kind}"]) == (step, 1)
        assert words in (file.parent / "files" / row[f"incidents/{kind}.text.path"]).read_text()


if __name__ == "__main__":
    skip_and_hang()
