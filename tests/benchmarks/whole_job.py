"""The language example from start to exit, against a plain script."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import language_model as example

from tests.benchmarks.timing import Row, interleave, ratios


def whole_job(device, steps=2000):
    """Each run has a new folder, so MLflow's database is made in it. The order is ours, plain, plain, ours."""
    text, losses = os.environ["BENCH_TEXT"], {}

    def timed(name, *arguments):
        with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
            started = time.perf_counter()
            output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
            seconds = time.perf_counter() - started
        losses[name] = float(re.search(r"valid/loss (\S+) after", output)[1])
        return seconds

    sides = {
        "ours": lambda: timed("ours", example.__file__, "--text", text, "--steps", steps),
        "plain": lambda: timed("plain", Path(__file__).with_name("plain_recipe.py"), text, steps),
    }
    seconds = interleave(sides, 2)
    note = f"baseline {min(seconds['plain']):.0f} s"
    yield Row(
        "The language example from start to exit / a plain script", ratios(seconds, "ours", "plain"), "<= 0.97", note
    )
    yield Row("Its `valid/loss`", [losses["ours"]], "<= 1.92", f"the plain script: {losses['plain']:.3f}")
