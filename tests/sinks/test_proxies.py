"""Servers that are slow to take a file, or strict about names."""

import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from camshaft.sinks import MLflowSink
from camshaft.sinks.delivery.destination import choose_run
from camshaft.sinks.delivery.outbox import Outbox
from tests.sinks.conftest import InlineSender
from tests.sinks.messages import new_id, started


def test_an_upload_may_take_longer_than_other_requests(monkeypatch):
    from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

    sizes = []

    class SlowProxy(BaseHTTPRequestHandler):
        def do_PUT(self):
            sizes.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            time.sleep(1.3)
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowProxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        store = HttpArtifactRepository(f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts")
        outbox = Outbox(Path("outbox"), InlineSender(None, None))
        outbox.put({"large.bin": bytes(10**7)})
        try:
            outbox.upload(SimpleNamespace(upload=lambda path, folder: store.log_artifact(str(path))))
        finally:
            server.shutdown()
    assert sizes == [10**7] and outbox.is_empty() and os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "1"


@pytest.mark.parametrize("experiment", [None, "demo"])
def test_databricks_needs_a_path_for_the_experiment(experiment, monkeypatch):
    monkeypatch.setattr("camshaft.sinks.delivery.process.SenderProcess", None)  # nothing may be sent
    with pytest.raises(ValueError, match="experiment='/Shared/demo'"):
        MLflowSink(experiment=experiment, tracking_uri="databricks://profile").receive(started(new_id()))
    assert choose_run("databricks", "/Shared/demo", None)["experiment"] == "/Shared/demo"
    assert choose_run("databricks", None, "a parent")["experiment"] is None
