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


def open_losses(page, uri, experiment):
    """Click from the list of experiments to the table of the view "Losses", as docs/mlflow.md describes."""
    page.goto(f"{uri}/#/experiments")
    page.get_by_text("Model training", exact=True).click()
    for close in page.locator('[data-component-id="mlflow.assistant.chat_panel.close"]').all():
        close.click()
    page.get_by_role("link", name=experiment, exact=True).click()
    page.get_by_role("button", name="Views").click()
    page.get_by_text("Losses", exact=True).click()
    page.get_by_text("viewing a shared view").wait_for()


def open_chart(page, metric="train/loss", runs=2):
    """Switch to the charts, and return that of `metric` once it has a line for each run. Nothing is scrolled."""
    page.locator("label:has(input[value=CHART])").click()
    chart = page.get_by_test_id("experiment-view-compare-runs-card").filter(
        has=page.get_by_role("heading", name=metric, exact=True)
    )
    chart.locator(".scatterlayer .js-line").nth(runs - 1).wait_for(state="attached")
    return chart


def save_picture(page, path):
    page.mouse.move(0, 0)
    page.wait_for_timeout(1500)  # the other charts, and the panel that slides shut
    page.screenshot(path=path)


def take_screenshot(database, experiment, path):
    """Serve a sqlite store on loopback, and save a picture of the losses of an experiment that camshaft created."""
    server = Server(Path(database).absolute())
    server.start()
    try:
        with browser_page() as page:
            open_losses(page, server.uri, experiment)
            open_chart(page)
            page.get_by_label("Hide banner").click()
            save_picture(page, path)
    finally:
        server.kill()


if __name__ == "__main__":
    take_screenshot(*sys.argv[1:])
