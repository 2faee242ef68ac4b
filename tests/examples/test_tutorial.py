"""The tutorial's script, put together as its reader does."""

import re
import runpy
import signal
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from camshaft.cli import main
from tests.distributed.harness import ROOT, environment, torchrun, torchrun_command

PLAIN, ENGINE, *ADDED, ENDING = re.findall(
    r"^```py(?:thon)?\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE
)


def script(added, ending="", *, epochs):
    before, run = ENGINE.replace("max_epochs=100", f"max_epochs={epochs}").split("engine.run")
    Path("train.py").write_text("".join([PLAIN.partition("# The loop")[0], before, *added, "engine.run", run, ending]))
    return "train.py"


def last_weights(name):
    main(["export", "runs/tutorial", f"{name}.safetensors"])
    Path("runs").rename(name)
    return load_file(f"{name}.safetensors")


@pytest.mark.parametrize("steps", range(len(ADDED)))
def test_the_script_works_after_each_step(steps):
    assert runpy.run_path(script(ADDED[:steps], epochs=2))["engine"].state.step == (72 if steps >= 3 else 282)


def test_two_ranks_resume_to_the_same_bits_and_match_one_process():
    state = runpy.run_path(script(ADDED, ENDING, epochs=20))["engine"].state
    assert (state.step, state.metrics["valid/loss"] < 0.3) == (720, True)
    alone = last_weights("alone")
    assert torchrun("train.py").returncode == 0
    whole = last_weights("whole")

    command = torchrun_command("train.py")
    with subprocess.Popen(
        command, env=environment(), text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        next(line for line in job.stdout if "valid/loss" in line)
        job.send_signal(signal.SIGINT)
        job.communicate()
    assert not Path("runs/tutorial/step_00000720").exists()
    result = torchrun("train.py")
    assert "{'loss': 0." in result.stdout, result.stdout
    for name, weight in last_weights("resumed").items():
        assert weight.equal(whole[name])
        assert weight.allclose(alone[name], atol=1e-2)
