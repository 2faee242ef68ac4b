"""Against a real `mlflow server`."""

from mlflow import MlflowClient

from camshaft.sinks import Message, MLflowSink
from tests.sinks.messages import ended, feed, new_id, started, steps
from tests.sinks.server import artifact, find_run, history, recorded_steps, wait_until


def test_every_point_arrives_once_through_a_killed_and_restarted_server(server, capsys):
    client, run_id = MlflowClient(server.uri), new_id()
    sink = MLflowSink("outage", server.uri)
    feed(sink, started(run_id), *steps(1, 1500))
    wait_until(lambda: recorded_steps(client, run_id))
    server.kill()  # most likely in the middle of a request
    feed(sink, *steps(1501, 2000), Message("mine", 2000, {"sample": "in the dark"}))

    def complained():
        feed(sink, *steps(2000, 2000))
        return "Cannot send to MLflow" in capsys.readouterr().err

    try:
        wait_until(complained)
    finally:
        server.start()
    feed(sink, *steps(2001, 2100), ended(2100))
    run = find_run(client, run_id)
    assert history(client, run, "train/loss") == [(n, 1 / n) for n in range(1, 2101)]
    assert artifact(client, run, "text/sample/step_00002000.txt") == b"in the dark"
    assert run.info.status == "FINISHED"
