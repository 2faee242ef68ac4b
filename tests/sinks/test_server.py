"""Against a real `mlflow server`."""

import os
import re

import pytest
from mlflow import MlflowClient

from camshaft.sinks import Message, MLflowSink
from tests.sinks.browser import browser_page, find_chromium, open_chart, open_losses, save_picture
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


@pytest.mark.skipif(find_chromium() is None, reason="needs chromium on the PATH")
@pytest.mark.usefixtures("inline_sender")
def test_the_ui_shows_the_losses_first_and_compares_two_runs(server, pytestconfig):
    table = "| event | handler |\n|---|---|\n| GRADIENTS_READY | ClipGradients |"
    earlier_in_the_alphabet = Message("training_step", 1, {f"throughput/{n}": n for n in range(9)})
    for name, offset, rate in (("slow", 0.5, 0.125), ("fast", 0.0, 0.25)):
        start = started(new_id(), params={"optimizer.lr": rate}, summary="Trains a model.", description=table)
        sink = MLflowSink("compared", server.uri, name)
        feed(sink, start, earlier_in_the_alphabet, *steps(1, 40, offset), ended(40))
    with browser_page() as page:
        open_losses(page, server.uri, "compared")
        for cell in ("0.125", "0.525", "0.25", "0.025"):  # each run's rate and last loss
            page.get_by_role("gridcell", name=cell, exact=True).wait_for()
        chart = open_chart(page)
        assert chart.bounding_box()["y"] < page.viewport_size["height"] / 2
        lines = chart.locator(".js-plotly-plot").evaluate("plot => plot.data.map(line => [...line.y])")
        assert sorted({tuple(line) for line in lines}) == [  # the UI draws each twice, for smoothing
            pytest.approx([1 / n + offset for n in range(1, 41)]) for offset in (0.0, 0.5)
        ]
        assert re.search(r"fast.*slow|slow.*fast", chart.inner_text(), re.DOTALL)
        page.get_by_text("throughput", exact=True).wait_for(state="attached")  # the view hides no other chart
        if picture := os.environ.get("CAMSHAFT_SCREENSHOT"):
            save_picture(page, pytestconfig.invocation_params.dir / picture)
        page.get_by_role("link", name="fast", exact=True).first.click()
        page.get_by_text("Trains a model.").wait_for()
        page.get_by_text("optimizer.lr", exact=True).first.wait_for()
        page.goto(f"{page.url.partition('?')[0]}/artifacts/setup/listeners/step_00000000.txt")
        page.get_by_text("GRADIENTS_READY").wait_for()
