import math
import random

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from camshaft import Events, Every
from camshaft.handlers import Accumulate, EventBus, Schedule, Seed, Validate, WarmupCosine
from tests.support import Recorder, Stream, gradients, record, script_scores, weight_engine


def used_rates(engine, model, data, **limits):
    """With a gradient of 1, the weight moves by the rate."""
    seen = record(engine, Events.OPTIMIZER_STEPPED, lambda _: -model.w.item())
    engine.run(data, **limits)
    return np.diff([0, *seen])


def test_the_cosine_is_as_long_as_the_run_in_steps_and_the_reported_rate_is_the_used_one():
    sink = Recorder()
    engine, model = weight_engine(Accumulate(4), WarmupCosine(2, min_lr=0.1), EventBus(sink, when=Every(steps=1)))
    rates = used_rates(engine, model, [gradients(1)] * 40)
    expected = [0.5, 1, *(0.1 + 0.45 * (1 + math.cos(math.pi * k / 8)) for k in range(1, 9))]
    assert rates == pytest.approx(expected, abs=1e-6)
    assert list(sink.series("train/lr").values()) == pytest.approx(expected)


@pytest.mark.parametrize(("steps", "warmup"), [(5, 1), (70, 7), (10**6, 5000)])
def test_the_default_warmup(steps, warmup):
    engine, model = weight_engine(WarmupCosine(total_steps=steps))
    assert used_rates(engine, model, [gradients(1)])[0] == pytest.approx(1 / warmup)


def test_it_refuses_to_guess_a_length():
    engine, model = weight_engine(WarmupCosine(min_lr=0.25))
    with pytest.raises(ValueError, match="max_steps"):
        engine.run(Stream([gradients(1)]))
    assert used_rates(engine, model, Stream([gradients(1)]), max_steps=3)[-1] == pytest.approx(0.25)


@pytest.mark.parametrize(("per", "expected"), [("step", [1, 0.5, 0.25, 0.125]), ("epoch", [1, 1, 0.5, 0.5])])
def test_a_torch_scheduler(per, expected):
    engine, model = weight_engine(Accumulate(2))
    engine.attach(Schedule(lr_scheduler.ExponentialLR(engine.state.optimizers[0], 0.5), per=per))
    reported = record(engine, Events.ITERATION_COMPLETED(every=2), lambda state: state.metrics["train/lr"])
    assert list(used_rates(engine, model, [gradients(1)] * 4, max_epochs=2)) == reported == expected


def test_a_scheduler_on_a_metric():
    engine, model = weight_engine(Validate([gradients(1)], Every(steps=2)))
    plateau = lr_scheduler.ReduceLROnPlateau(engine.state.optimizers[0], factor=0.5, patience=0)
    with pytest.raises(ValueError, match="needs a metric"):
        Schedule(plateau)
    script_scores(engine.attach(Schedule(plateau, metric="valid/loss")), lambda step: 1.0)
    assert list(used_rates(engine, model, [gradients(1)] * 7)) == [1, 1, 1, 1, 0.5, 0.5, 0.25]


def test_a_scheduler_of_another_optimizer():
    other = weight_engine()[0].state.optimizers[0]
    with pytest.raises(ValueError, match="does not step"):
        weight_engine(Schedule(lr_scheduler.StepLR(other, 1)))


def test_seed():
    engine, _ = weight_engine(Seed(7))
    draws = record(engine, Events.STARTED, lambda _: (torch.rand(()).item(), random.random(), np.random.rand()))
    engine.run([gradients(1)])
    expected = torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    assert draws == [(expected, random.Random(7).random(), np.random.RandomState(7).rand())]


def test_a_second_stage_peaks_at_a_rate_set_by_hand():
    engine, _ = weight_engine(WarmupCosine(1))
    rates = record(engine, Events.OPTIMIZER_STEPPED, lambda state: state.metrics["train/lr"])
    for by_hand in ({}, {}, {"lr": 0.01}):
        engine.state.optimizers[0].param_groups[0].update(by_hand)
        engine.run([gradients(1)] * 2)
    assert rates == [1, 0, 1, 0, 0.01, 0]


class Recording:
    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, []

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def scheduler_with(step, optimizer):
    return type("Own", (Recording,), {"step": step})(optimizer)


@pytest.mark.parametrize(
    ("step", "options", "calls"),
    [
        (lambda self, epoch: self.calls.append(epoch), {"per": "epoch"}, [1, 2]),
        (lambda self, global_step, /: self.calls.append(global_step), {}, [1, 2, 3, 4]),
        (lambda self, epoch=None: self.calls.append(epoch), {"per": "epoch"}, [None, None]),
        (lambda self, value: self.calls.append(value), {"metric": "valid/loss"}, [-2, -4]),
        (lambda self, *args, **kwargs: self.calls.append(args), {"metric": "valid/loss"}, [(-2,), (-4,)]),
        (
            lambda self, epoch=None, metrics=None: self.calls.append((epoch, metrics)),
            {"metric": "valid/loss"},
            [(None, -2), (None, -4)],
        ),
        (
            lambda self, val_loss, epoch: self.calls.append((epoch, val_loss)),
            {"metric": "valid/loss"},
            [(1, -2), (2, -4)],
        ),
    ],
)
def test_a_schedulers_step_gets_what_its_signature_names(step, options, calls):
    engine, _ = weight_engine(Validate([gradients(1)]))
    scheduler = scheduler_with(step, engine.state.optimizers[0])
    engine.attach(Schedule(scheduler, **options)).run([gradients(1)] * 2, max_epochs=2)
    assert scheduler.calls == calls


@pytest.mark.parametrize(
    ("step", "options", "remedy"),
    [
        (lambda self, t: None, {}, "name that parameter epoch, step or metric"),
        (lambda self, epoch: None, {}, "per='epoch'"),
        (lambda self, metric: None, {}, "needs a metric"),
        (lambda self, epoch=None: None, {"metric": "valid/loss"}, "takes a score"),
    ],
)
def test_a_step_that_cannot_be_called_rightly_is_refused(step, options, remedy):
    with pytest.raises(ValueError, match=remedy):
        Schedule(scheduler_with(step, None), **options)
