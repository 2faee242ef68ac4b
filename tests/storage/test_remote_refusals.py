"""The real clients of all three kinds of store, against a server on loopback that refuses them."""

import os
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from camshaft import CheckpointError
from camshaft.common import buckets
from camshaft.common.paths import remote_path
from camshaft.storage.places import folder_at
from tests.storage import stores
from tests.storage.stores import RUN, train


@pytest.fixture
def refusing(monkeypatch):
    """A server that answers with the statuses in its list, and repeats each request's headers, as S3's errors do."""
    statuses, seen = [403], []

    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(f"{self.path} {self.headers}")
            body = f"<Error><Code>No</Code><Message>Bad {stores.TOKEN}</Message><Sent>{seen[-1]}</Sent></Error>"
            self.send_response(statuses.pop() if statuses[1:] else statuses[0])
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body.encode())

        def do_HEAD(self):
            self.send_error(statuses[0])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stores.use_endpoint(monkeypatch, server.server_port)
        yield statuses, seen
        server.shutdown()


@pytest.mark.parametrize(("scheme", "sent"), [("s3", stores.KEY_ID), ("gs", "Bearer"), ("az", "SharedKey")])
def test_a_refusal_is_not_retried_and_shows_no_credentials(refusing, scheme, sent):
    with pytest.raises(CheckpointError, match=r"cannot be used for checkpoints.*403 Forbidden: No: Bad") as caught:
        train(f"{scheme}://bucket/run")
    [request], text = refusing[1], "".join(traceback.format_exception(caught.value))
    assert sent in request and not any(secret in text for secret in (sent, stores.TOKEN, stores.SECRET))


def test_a_busy_store_is_asked_again(refusing):
    statuses, seen = refusing
    statuses += [503, 429]
    with pytest.raises(CheckpointError, match="403"):
        train()
    assert len(seen) == 3


def test_an_interruption_ends_the_retries_of_the_other_requests(refusing, monkeypatch):
    monkeypatch.setattr(buckets, "OUTAGE_SECONDS", 20)
    statuses, seen = refusing
    statuses[:], failures = [503], []

    def work(interrupts):
        while interrupts and not seen:
            time.sleep(0.01)
        if interrupts:
            raise KeyboardInterrupt
        with pytest.raises(ConnectionError) as caught:
            remote_path(RUN).exists()
        failures.append(str(caught.value))

    with pytest.raises(KeyboardInterrupt):
        buckets.in_parallel(work, [True, False])
    assert "503" in failures[0] and "has failed for over" not in failures[0]


def test_a_rank_that_the_store_refuses_is_told_the_remedy(refusing):
    with pytest.raises(CheckpointError, match=r"Not every rank sees s3://bucket/run .*403.*the same endpoint"):
        folder_at(remote_path(RUN)).check_access()


@pytest.mark.parametrize(
    ("name", "slip", "remedy"),
    [
        ("AWS_ACCESS_KEY_ID", "{}\n".format, "Take the space or line break off the ends of AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "{} ".format, "Take the space or line break off the ends of AWS_SECRET_ACCESS_KEY"),
        ("AWS_ENDPOINT", lambda url: url.removeprefix("http://"), "Begin AWS_ENDPOINT with https:// or http://"),
    ],
)
def test_a_slip_in_a_variable_is_named(refusing, monkeypatch, name, slip, remedy):
    """obstore panics at the first and the last."""
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=f"{remedy}$") as caught:
        patch.setenv(name, slip(os.environ[name]))
        train()
    assert not any(key in "".join(traceback.format_exception(caught.value)) for key in (stores.KEY_ID, stores.SECRET))
    with pytest.raises(CheckpointError, match=r"403 Forbidden: No: Bad \*+$"):
        train()


def test_an_outage_is_told_of_once(refusing, monkeypatch, capsys):
    monkeypatch.setattr(buckets, "OUTAGE_SECONDS", 0.5)
    monkeypatch.setattr(buckets, "_quiet_until", {})
    refusing[0][:] = [503]
    with pytest.raises(CheckpointError, match="has failed for over"):
        train()
    [notice] = capsys.readouterr().err.splitlines()
    assert "s3://bucket has failed, and is tried again" in notice and "503" in notice and stores.TOKEN not in notice
