"""State that is split over the ranks, or that the run has added, across a resume."""

import warnings
from datetime import timedelta

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from camshaft import Engine, Events, Handler, Loader, TrainStep
from camshaft.distributed.launch import join
from camshaft.handlers import Checkpoint, GradientSync, Shard, TensorParallel, Validate
from tests.distributed.harness import case, world
from tests.storage.test_changes import SAMPLES, head_alone, plain_unfreezing, unfreeze
from tests.support import assert_same, batched, plain_tokens, stop_at, token_loss, token_model


class AllReadTheSame(Handler):
    def on_attach(self, attachment):
        attachment.need_layout(ensemble_size=2)


@case(2, same_ranks=False, other_layout=True)
def a_split_optimizer_resumes(other_layout):
    def run(epochs, data, *handlers):
        model = token_model()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        engine = Engine(TrainStep(model, optimizer, token_loss)).attach(GradientSync(), Checkpoint("run"), *handlers)
        return engine.run(data, epochs).model

    join(torch.device("cpu"), timedelta(minutes=5))
    run(1, Loader(SAMPLES, 2))
    if other_layout:
        with warnings.catch_warnings(action="ignore"):
            model = run(2, Loader(SAMPLES, 4), AllReadTheSame())
    else:
        model = run(2, Loader(SAMPLES, 2))
    assert_same(model, plain_tokens(batched(SAMPLES, 4), optimizer=torch.optim.Adam, epochs=2), 1e-10)


@case(2, ddp=GradientSync, shard=Shard)
def a_group_that_a_listener_added_comes_back(sync):
    for stop in (5, 9, None):
        model, optimizer = head_alone()
        engine = Engine(TrainStep(model, optimizer, token_loss)).attach(sync(), Checkpoint("run"))
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), unfreeze, model, optimizer)
        if stop:
            stop_at(engine, stop)
        engine.run(Loader(SAMPLES, 2 // world()), 3)
    assert_same(model, plain_unfreezing(), 1e-10)


@case(2)
def a_tensor_parallel_output_is_counted_in_validation():
    model, plan = token_model(), {"0": ColwiseParallel(), "3": RowwiseParallel()}
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), lambda p, y: p.square().mean()))
    engine.attach(TensorParallel(plan, 2), validate := Validate(batched(SAMPLES, 3)))
    expected = token_model()(batched(SAMPLES, 8)[0][0]).square().mean().item()
    assert validate.run(engine)["valid/loss"] == pytest.approx(expected, abs=1e-12)
