"""Options read from a file or a command line arrive as text, and "False" is true."""

import inspect
import math
import types
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import camshaft
from camshaft import Loader, ensemble, handlers, sinks

REQUIRED = {
    "Accumulate": lambda: {"n": 2},
    "AutoTrainer": lambda: {"model": nn.Linear(1, 1), "optimizer": torch.optim.SGD, "dataloader": []},
    "Checkpoint": lambda: {"directory": "run", "score": "valid/loss"},
    "EarlyStopping": lambda: {"metric": "valid/loss", "patience": 1},
    "Every": lambda: {"steps": 1},
    "Loader": lambda: {"dataset": range(4), "batch_size": 2},
    "MixedPrecision": lambda: {"precision": "fp16"},
    "Mixture": lambda: {"datasets": [range(4)], "weights": [1], "length": 4},
    "Profile": lambda: {"directory": "run"},
    "RolloutStep": lambda: {
        "model": (model := nn.Linear(1, 1)),
        "optimizer": torch.optim.SGD(model.parameters()),
        "loss_fn": nn.MSELoss(),
    },
    "Seed": lambda: {"n": 0},
    "TensorParallel": lambda: {"plan": {"0": object()}, "size": 2},
    "TrainMetrics": lambda: {"metrics": {"error": nn.L1Loss()}},
    "Validate": lambda: {"data": [(1, 2)]},
    "crps": lambda: {"ensemble": torch.zeros(2, 3), "target": torch.zeros(2)},
    "evaluate": lambda: {"model": nn.Linear(1, 1), "data": []},
    "predict": lambda: {"model": nn.Linear(1, 1), "data": []},
    "load_model": lambda: {"path": "run", "model": nn.Linear(1, 1)},
}
SLIPS = {bool: ["False"], int: ["2", 2.5], float: ["0.5", math.nan]}
NOT_OPTIONS = {"Loss", "Message", "auto_trainer", "gather_tensor", "latitude_weights"}  # values, or a wrapper


def slips_for(annotation):
    kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    kinds = [kind for kind in kinds if kind is not type(None)]
    return SLIPS[kinds[0]] if all(kind in SLIPS for kind in kinds) else []


def slips():
    for module in (camshaft, handlers, sinks, ensemble):
        for name in sorted(set(module.__all__) - NOT_OPTIONS):
            made = getattr(module, name)
            if inspect.isfunction(made) or (inspect.isclass(made) and not issubclass(made, Exception)):
                for option in inspect.signature(made).parameters.values():
                    for slip in slips_for(option.annotation):
                        yield pytest.param(made, option.name, slip, id=f"{name}({option.name}={slip!r})")


@pytest.mark.parametrize(("made", "option", "slip"), list(slips()))
def test_an_option_of_the_wrong_type_is_refused_by_name(made, option, slip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=f"{option}.* not {slip!r}"):
        made(**REQUIRED.get(made.__name__, dict)() | {option: slip})


@pytest.mark.parametrize("flag", [1, np.True_, torch.tensor(True), 0, None])
def test_what_plainly_means_yes_or_no_is_a_flag(flag):
    assert len(Loader(range(5), 2, drop_last=flag)) == (2 if flag else 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: handlers.MixedPrecision("fp16", init_scale=math.inf),
        lambda: handlers.GradientSync(timeout=math.inf),
        lambda: handlers.WarmupCosine(min_lr=math.inf),
    ],
)
def test_infinity_is_refused_where_it_cannot_work(make):
    with pytest.raises(ValueError, match="finite, not inf"):
        make()


@pytest.mark.parametrize("path", ["valid.csv", Path("valid.csv"), {"news": "valid.csv"}])
def test_a_path_is_not_data(path):
    with pytest.raises(ValueError, match=r"'valid\.csv' is a name.*Read"):
        handlers.Validate(path)
