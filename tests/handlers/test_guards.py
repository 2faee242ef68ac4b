import math

import pytest
import torch
from torch import nn

from camshaft import Engine, TrainStep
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
