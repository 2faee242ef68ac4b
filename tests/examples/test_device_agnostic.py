import importlib
import linecache
from pathlib import Path

import pytest
import torch

from camshaft.checks import check_devices


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("device_agnostic")


def test_the_drafts_faults_are_found_on_their_lines(example):
    batch = example.draft_collate(example.make_samples(4, seed=0))
    faults = check_devices(example.Draft(), batch).faults
    culprits = [".numpy()", "self.recency", "torch.zeros", ".std", ".mean"]
    for fault, culprit in zip(faults, culprits, strict=True):
        assert culprit in linecache.getline(fault.file, fault.line)
    assert faults[3].path == "batch['normaliser'].std"


def test_the_fixes_change_no_forecast(example):
    samples, draft, fixed = example.make_samples(4, seed=0), example.Draft(), example.Forecaster()
    fixed.load_state_dict({**draft.state_dict(), "recency": draft.recency})
    assert torch.equal(fixed(example.collate(samples)), draft(example.draft_collate(samples)))


def test_it_reports_and_then_learns(example, capsys):
    example.main(["--steps", "60"])
    output = capsys.readouterr().out
    assert output.index("5 faults") < output.index("0 faults, 0 notes") < output.index("for 60 steps")
    # Forecasting each sensor's mean would miss by 2/pi of the average amplitude, 2.25: by 1.43.
    assert float(output.split()[-1]) < 0.7
