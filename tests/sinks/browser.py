"""Looking at MLflow's real UI in headless Chromium.

For a picture of your own runs: python -m tests.sinks.browser mlflow.db EXPERIMENT picture.png
"""

import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.sinks.server import Server

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.set_default_timeout(120_000)
        # The UI's assistant would have the server look for language models on other ports.
        page.route(re.compile(r"/ajax-api/.*/assistant/"), lambda route: route.abort())
        try:
            yield page
        finally:
            browser.close()


def compare_runs(page, uri, experiment_id, metric="train/loss", runs=2, search=""):
    """Open the experiment's charts, and return the chart of `metric` once it has a line for each run."""
    view = "compareRunsMode=CHART&workflowType=machine_learning"
    page.goto(f"{uri}/#/experiments/{experiment_id}/runs?{view}")
    page.get_by_placeholder("Search metric charts").wait_for()
    for close in page.locator('[data-component-id="mlflow.assistant.chat_panel.close"]').all():
        close.click()
    page.get_by_placeholder("Search metric charts").fill(search)  # charts far down the page are not drawn
    chart = page.get_by_test_id("experiment-view-compare-runs-card").filter(
        has=page.get_by_role("heading", name=metric, exact=True)
    )
    chart.scroll_into_view_if_needed()
    chart.locator(".scatterlayer .js-line").nth(runs - 1).wait_for(state="attached")
    return chart


def save_picture(page, path):
    page.mouse.move(0, 0)
    page.wait_for_timeout(1500)  # the other charts, and the panel that slides shut
    page.screenshot(path=path)


def take_screenshot(database, experiment, path, metric="train/loss"):
    """Serve a sqlite store on loopback, and save a picture of an experiment's runs side by side."""
    from mlflow import MlflowClient

    server = Server(Path(database).absolute())
    server.start()
    try:
        experiment_id = MlflowClient(server.uri).get_experiment_by_name(experiment).experiment_id
        with browser_page() as page:
            compare_runs(page, server.uri, experiment_id, metric, search="^(train|valid)/")
            save_picture(page, path)
    finally:
        server.kill()


if __name__ == "__main__":
    take_screenshot(*sys.argv[1:])
