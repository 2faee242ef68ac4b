import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from camshaft import Engine, Events, Every, Loader, TrainStep
from camshaft.handlers import Accumulate, Checkpoint, EventBus, Schedule, Seed, Validate, WarmupCosine
from tests.support import (
    Recorder,
    Stream,
    batched,
    gradients,
    record,
    script_scores,
    stop_at,
    token_engine,
    token_samples,
    weight_engine,
)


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


@pytest.mark.parametrize("own_rate", [None, 0.5])
def test_a_group_that_joins_with_a_tensor_for_its_rate_follows_the_schedule(own_rate):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([model.weight], lr=torch.tensor(1.0))
    engine = Engine(TrainStep(model, optimizer, torch.nn.MSELoss())).attach(WarmupCosine(4))
    group = {"params": [model.bias]} | ({"lr": torch.tensor(own_rate)} if own_rate else {})
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: optimizer.add_param_group(group))
    rates = record(engine, Events.OPTIMIZER_STEPPED, lambda _: [float(each["lr"]) for each in optimizer.param_groups])
    engine.run([(torch.zeros(1, 1), torch.zeros(1, 1))] * 4)
    assert rates[1:] == [[share, share * (own_rate or 1)] for share in (0.5, 0.75, 1)]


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


BUILDERS = {
    "one cycle": lambda optimizer, total_steps: lr_scheduler.OneCycleLR(
        optimizer, optimizer.param_groups[0]["lr"], total_steps
    ),
    "cosine": lambda optimizer, total_steps: lr_scheduler.CosineAnnealingLR(optimizer, total_steps),
    "warm-up first": lambda optimizer, total_steps: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.PolynomialLR(optimizer, total_steps - 2)],
        [2],
    ),
}


def planned_options(build, length, lr=0.1):
    optimizer, seen = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=lr), []
    scheduler = build(optimizer, length)
    for _ in range(length):
        seen.append(options_in_use([optimizer]))
        optimizer.step()
        scheduler.step()
    return seen


def options_in_use(optimizers):
    return optimizers[0].param_groups[0]["lr"], optimizers[0].param_groups[0]["betas"][0]


def built_engine(build, *handlers, lr=0.1, **options):
    engine, _ = token_engine(Schedule(build, **options), Accumulate(2), *handlers, optimizer=torch.optim.AdamW, lr=lr)
    return engine, record(engine, Events.GRADIENTS_READY, lambda state: options_in_use(state.optimizers))


FIVE = batched(token_samples(5), 1)  # three updates an epoch


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", BUILDERS.values(), ids=list(BUILDERS))
class TestBuildingFromTheLength:
    def test_it_gets_the_true_length_in_each_run(self, build):
        engine, seen = built_engine(build)
        engine.run(FIVE, max_epochs=4)
        engine.run(FIVE, max_epochs=3)
        assert seen == planned_options(build, 12) + planned_options(build, 9)

    def test_in_epochs(self, build):
        engine, seen = built_engine(build, per="epoch")
        engine.run(FIVE, max_steps=17)
        assert seen[::3] == planned_options(build, 6)

    @pytest.mark.parametrize("from_memory", [False, True])
    def test_a_resume_goes_on(self, build, from_memory):
        engine, seen = built_engine(build, *[Checkpoint("run")] * (not from_memory))
        stop_at(engine, 5)
        engine.run(FIVE, max_epochs=4)
        engine, later = (engine, []) if from_memory else built_engine(build, Checkpoint("run"))
        engine.run(FIVE, max_epochs=4)
        assert seen + later == planned_options(build, 12)

    @pytest.mark.parametrize("per", ["step", "epoch"])
    def test_a_longer_run_stretches_it(self, build, per, capsys):
        built_engine(build, Checkpoint("run"), per=per)[0].run(FIVE, max_epochs=4)
        engine, seen = built_engine(build, Checkpoint("run"), per=per)
        engine.run(FIVE, max_epochs=7)
        assert (seen, seen[::3])[per == "epoch"] == (planned_options(build, 21)[12:], planned_options(build, 7)[4:])[
            per == "epoch"
        ]
        assert "joins it at step 12" in capsys.readouterr().err

    @pytest.mark.parametrize("left_out", [[], ["lr"]])
    def test_another_rate_counts_only_if_the_saved_one_is_left_out(self, build, left_out):
        engine, _ = built_engine(build, Checkpoint("run"))
        stop_at(engine, 5)
        engine.run(FIVE, max_epochs=4)
        engine, seen = built_engine(build, Checkpoint("run", leave_out=left_out), lr=0.3)
        with nullcontext() if left_out else pytest.warns(UserWarning, match=r"leave_out=\['lr'\]"):
            engine.run(FIVE, max_epochs=4)
        assert seen == planned_options(build, 12, lr=0.3 if left_out else 0.1)[5:]

    def test_a_ready_made_scheduler_of_another_length_draws_a_warning(self, build):
        def run(length, **options):
            engine, _ = token_engine(optimizer=torch.optim.AdamW)
            engine.attach(Schedule(build(engine.state.optimizers[0], length), **options)).run(FIVE, max_epochs=4)

        with pytest.warns(UserWarning, match=r"built for 30 updates, but the run will step it 20 times. To build"):
            run(30)
        with pytest.warns(UserWarning, match="built for 20 epochs"):
            run(20, per="epoch")
        run(20)
        run(4, per="epoch")


def test_a_built_plateau_keeps_its_patience_across_a_resume():
    def train(folder, stop=None):
        engine, seen = built_engine(
            lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, patience=2),
            *(Validate(FIVE, Every(steps=1)), Checkpoint(folder)),
            metric="valid/loss",
        )
        script_scores(engine, lambda step: 1.0)
        if stop:
            stop_at(engine, stop)
        engine.run(FIVE, max_steps=9)
        return [rate for rate, _ in seen]

    assert train("run", 5) + train("run") == pytest.approx([0.1] * 4 + [0.01] * 3 + [0.001] * 2)


def test_a_built_plateau_takes_a_state_that_is_loaded_before_the_run():
    def parts():
        schedule = Schedule(lambda each, _: lr_scheduler.ReduceLROnPlateau(each, patience=2), metric="valid/loss")
        return weight_engine(schedule, Validate([gradients(0)], Every(steps=1))), schedule

    ((first, _), saved), ((engine, model), schedule) = parts(), parts()
    stop_at(first, 2)
    first.run([gradients(1)] * 6)
    engine.load_state_dict(first.state_dict())
    schedule.load_state_dict(saved.state_dict())
    assert used_rates(engine, model, [gradients(1)] * 6) == pytest.approx([1, 1, 0.1, 0.1])


def test_building_is_refused_without_a_length_or_a_scheduler():
    with pytest.raises(ValueError, match="max_steps"):
        built_engine(BUILDERS["cosine"])[0].run(Stream(FIVE))
    assert built_engine(BUILDERS["cosine"])[0].run(Stream(FIVE), max_steps=2).step == 2
    with pytest.raises(TypeError, match="must return a scheduler"):
        built_engine(lambda optimizer, total_steps: 0.1)[0].run(FIVE)
    with pytest.raises(TypeError, match=r"function \(optimizer, total_steps\)"):
        Schedule(lambda optimizer: None)


@pytest.mark.parametrize("samples", [3, lambda step: 1 + step % 4])
@pytest.mark.parametrize("limit", [{"max_steps": 13}, {"max_epochs": 4}, {"max_iters": 22}])
def test_the_length_is_true_for_updates_of_so_many_samples(samples, limit):
    told = {}

    def told_in(per):
        return lambda optimizer, total_steps: told.update({per: total_steps}) or lr_scheduler.StepLR(optimizer, 1)

    handlers = Schedule(told_in("step"), name="step"), Schedule(told_in("epoch"), per="epoch")
    state = token_engine(Accumulate(samples=samples), *handlers)[0].run(Loader(token_samples(10), 2), **limit)
    assert told == {"step": state.step, "epoch": state.epoch}
