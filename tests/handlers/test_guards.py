import math

import pytest
import torch
from torch import nn

from camshaft import Engine, Events, TrainStep
from camshaft.handlers import Checkpoint, DetectAnomaly, GuardNonFinite
from tests.support import Weight, gradients, weight_engine

BAD = gradients(math.nan)


def test_it_raises_before_the_weights_are_touched():
    engine, model = weight_engine(GuardNonFinite())
    with pytest.raises(FloatingPointError, match="step 2"):
        engine.run([gradients(1), BAD])
    assert model.w.item() == -1


def test_it_skips_up_to_n_in_a_row():
    engine, model = weight_engine(GuardNonFinite(2))
    with pytest.warns(UserWarning, match="skipped"), pytest.raises(FloatingPointError, match="batch 7"):
        engine.run([BAD, BAD, gradients(1), gradients(1), BAD, BAD, BAD])
    assert model.w.item() == -2


def test_a_skipped_step_leaves_batch_norm_clean():
    model = nn.BatchNorm1d(1)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), nn.MSELoss())).attach(GuardNonFinite(1))
    with pytest.warns(UserWarning, match="skipped"):
        engine.run([(torch.tensor([[math.nan], [1]]), torch.zeros(2, 1))])
    assert model.running_mean.item() == 0


class Tally(nn.Module):
    """Each pass adds its input to every buffer, its parts' too."""

    def __init__(self):
        super().__init__()
        self.weight, self.part, self.other = nn.Parameter(torch.ones(())), nn.Module(), nn.Module()
        self.part.register_buffer("total", torch.zeros(2))
        self.register_buffer("later", None)

    def forward(self, x):
        for buffer in self.buffers():
            buffer += x
        return self.weight * x


def move(model, holder, name):
    total = model.part.total
    del model.part.total
    holder.register_buffer(name, total)


BUFFER_CHANGES = {
    "none": lambda model: None,
    "added": lambda model: model.other.register_buffer("new", torch.ones(3, dtype=torch.float64)),
    "set": lambda model: setattr(model, "later", torch.ones(3)),
    "replaced": lambda model: setattr(model.part, "total", torch.full((2,), 7.0)),
    "removed": lambda model: delattr(model.part, "total"),
    "renamed": lambda model: move(model, model.part, "renamed"),
    "moved": lambda model: move(model, model.other, "total"),
    "resized": lambda model: model.part.total.resize_(5).fill_(3),
    "retyped": lambda model: setattr(model.part.total, "data", torch.full((2,), 0.1, dtype=torch.float64)),
    "in a new part": lambda model: model.other.add_module("inner", Tally().part),
}


@pytest.mark.filterwarnings("ignore:The gradients of step")
@pytest.mark.parametrize("change", BUFFER_CHANGES)
def test_a_skip_puts_back_buffers_that_have_changed_during_the_run(change):
    models = Tally(), Tally()
    for model, inputs in zip(models, ([1.0, 2.0, 3.0], [1.0, 2.0, 3.0, math.nan]), strict=True):
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss())).attach(GuardNonFinite(1))
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), BUFFER_CHANGES[change], model)
        assert engine.run([(torch.tensor(x), torch.zeros(())) for x in inputs]).step == 3
    expected, found = ({name: each.tolist() for name, each in model.state_dict().items()} for model in models)
    assert found == expected
    assert dir(models[1].part) == dir(models[0].part)


def test_detect_anomaly_names_the_operation_and_is_switched_off_again():
    model = Weight()
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), lambda p, y: (p.sqrt() * 0).mean()))
    with pytest.warns(UserWarning, match="SqrtBackward"), pytest.raises(RuntimeError, match=r"SqrtBackward0.*nan"):
        engine.attach(DetectAnomaly()).run([gradients(1)])
    assert not torch.is_anomaly_enabled()


def test_skips_in_a_row_are_counted_across_a_resume():
    def run(iterations):
        weight_engine(GuardNonFinite(1), Checkpoint("run"))[0].run([BAD, BAD], max_iters=iterations)

    with pytest.warns(UserWarning, match="skipped"):
        run(1)
    with pytest.raises(FloatingPointError):
        run(2)


@pytest.mark.filterwarnings("ignore:The gradients of step")
def test_a_fresh_run_counts_its_skips_from_zero():
    engine, _ = weight_engine(GuardNonFinite(1))
    engine.run([gradients(1), BAD])
    assert engine.run([BAD, gradients(1)]).step == 1
