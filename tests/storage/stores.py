"""What the tests of object stores share: a small run, a look into a store, and MinIO on loopback."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException

from camshaft import Events, Every, load_model
from camshaft.common.paths import remote_path
from camshaft.handlers import Checkpoint, EventBus
from tests.distributed.harness import free_port
from tests.support import Recorder, Weight, gradients, record, weight_engine

RUN = "s3://bucket/run"
EVERY_STEP = Every(steps=1)
DATA = [gradients(value) for value in (1, 2, 4, 8)]
MINIO = shutil.which("minio")
KEY_ID, SECRET, TOKEN = "id-4f1c9e77", "secret-b83d20aa", "token-77e0c1d5"
ACCOUNT_KEY = "YWNjb3VudC1rZXk="


def use_endpoint(monkeypatch, port):
    """Every kind of store gets a loopback endpoint and keys. With none, a client would ask a metadata address."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    endpoint = f"http://127.0.0.1:{port}"
    account = {"gcs_base_url": endpoint, "disable_oauth": True, "client_email": "", "private_key_id": ""}
    variables = {
        **{f"{cloud}_ALLOW_HTTP": "true" for cloud in ("AWS", "GOOGLE", "AZURE")},
        "AWS_ENDPOINT": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": TOKEN,
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps({**account, "private_key": ""}),
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "account",
        "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def train(url=RUN, max_steps=4, **options):
    """Returns the step that it started from, the weight, and the message run_started."""
    sink = Recorder()
    engine, model = weight_engine(Checkpoint(url, EVERY_STEP, **options), EventBus(sink))
    start = record(engine, Events.STARTED)
    engine.run(DATA, max_steps=max_steps)
    return start[0], model.w.item(), sink.of("run_started")[0].values


def weight(url, **options):
    load_model(model := Weight(), url, **options)
    return model.w.item()


def contents(url):
    folder = remote_path(url)
    return {name: (folder / name).read_bytes() for name in folder.files()}


def fill(url, files):
    for name, data in files.items():
        (remote_path(url) / name).write_bytes(data)


def steps(url):
    names = [name for name, size in remote_path(url).files().items() if size and name.endswith("/manifest.json")]
    return sorted(int(name[5:13]) for name in names if name.startswith("step_"))


def leftovers(url):
    """What lies in a step's folder and is no part of its checkpoint."""
    files = contents(url)
    left = {name for name in files if name.startswith("step_")}
    for step in (f"step_{step:08d}" for step in steps(url)):
        manifest = json.loads(files[f"{step}/manifest.json"])
        named = [f"{manifest.get('upload', '')}/{name}".lstrip("/") for name in manifest["files"]]
        left -= {f"{step}/{name}" for name in ("manifest.json", ".home.json", *named)}
    return left


class Minio:
    """It has one bucket, called `bucket`."""

    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        (folder / "data/bucket").mkdir(parents=True)

    def start(self):
        settings = {"ROOT_USER": KEY_ID, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
        self.process = subprocess.Popen(
            [MINIO, "server", "data", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "certs", "--quiet"],
            cwd=self.folder,
            env={"HOME": str(self.folder), **{f"MINIO_{name}": value for name, value in settings.items()}},
            stdout=subprocess.DEVNULL,
        )
        while self.process.poll() is None:
            with suppress(OSError, HTTPException):
                connection = HTTPConnection("127.0.0.1", self.port, timeout=10)
                connection.request("GET", "/minio/health/cluster")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.05)
        raise RuntimeError("MinIO has not started.")

    def stop(self):
        self.process.kill()
        self.process.wait()
