"""A real `mlflow server` on loopback, and looking into a store."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path


class Server:
    def __init__(self, database: Path):
        self.database = database
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"
        self._process = None

    def start(self):
        log = self.database.with_name("server.log")
        command = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--host", "127.0.0.1"]
        command += ["--port", str(self.port), "--backend-store-uri", f"sqlite:///{self.database}"]
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                cwd=self.database.parent,
                env={**os.environ, **quiet, "MLFLOW_MODEL_CATALOG_URI": ""},
                stdout=output,
                stderr=output,
                process_group=0,
            )

        def answers():
            assert self._process.poll() is None, log.read_text()
            try:
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with direct.open(f"{self.uri}/health", timeout=5):
                    return True
            except OSError:
                return False

        try:
            wait_until(answers)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        if self._process is not None and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return result


def find_runs(client, run_id):
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, f"tags.`camshaft.run_id` = '{run_id}'")


def find_run(client, run_id):
    [run] = find_runs(client, run_id)
    return run


def history(client, run, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))


def recorded_steps(client, run_id, key="train/loss"):
    return [step for run in find_runs(client, run_id) for step, _ in history(client, run, key)]


def artifact(client, run, path):
    return Path(client.download_artifacts(run.info.run_id, path, os.getcwd())).read_bytes()
