"""Other libraries' schedulers give the rates of a plain loop, also across a resume."""

import importlib

import pytest
import torch
from diffusers import optimization as diffusers
from transformers import optimization as transformers

from camshaft import Engine, Events, Every, TrainStep
from camshaft.handlers import Checkpoint, Schedule, Validate
from tests.ecosystem.vision import timm
from tests.support import Weight, assert_same, gradients, mean_loss, plain_training, record, script_scores, stop_at

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

importlib.import_module("timm.scheduler")

DATA, EPOCHS = [gradients(1)] * 2, 8
BY_METRIC, BY_EPOCH = {"metric": "valid/loss"}, {"per": "epoch"}


def timm_loop(scheduler, epoch, step, score):
    scheduler.step_update(step)
    if step % len(DATA) == 0:
        scheduler.step(epoch, score)


def each_step(scheduler, epoch, step, score):
    scheduler.step()


def each_score(scheduler, epoch, step, score):
    if score is not None:
        scheduler.step(score)


def cosine(**options):
    return lambda optimizer: timm.scheduler.CosineLRScheduler(optimizer, 12, warmup_t=2, warmup_lr_init=0.1, **options)


def plateau(**options):
    return lambda optimizer: timm.scheduler.PlateauLRScheduler(optimizer, 0.5, patience_t=1, mode="min", **options)


def named(library, name, **options):
    return lambda optimizer: library.get_scheduler(
        name, optimizer, num_warmup_steps=3, num_training_steps=16, **options
    )


CASES = {
    "timm by epoch": (cosine(noise_range_t=3), BY_EPOCH, timm_loop),
    "timm by epoch, with a score": (cosine(), BY_METRIC, timm_loop),
    "timm by update": (cosine(t_in_epochs=False), {}, timm_loop),
    "timm plateau": (plateau(), BY_METRIC, timm_loop),
    "timm plateau, warm-up and noise": (plateau(warmup_t=2, cooldown_t=1, noise_range_t=4), BY_METRIC, timm_loop),
    "transformers cosine": (named(transformers, "cosine"), {}, each_step),
    "transformers greedy": (lambda optimizer: transformers.GreedyLR(optimizer, patience=1), BY_METRIC, each_score),
    "diffusers polynomial": (named(diffusers, "polynomial"), {}, each_step),
    "diffusers piecewise": (named(diffusers, "piecewise_constant", step_rules="1:4,0.5:9,0.1"), {}, each_step),
}


def plain_rates(make, loop, scored_every=1):
    optimizer = torch.optim.SGD(Weight().parameters(), lr=1.0)
    scheduler, rates = make(optimizer), []
    for step in range(1, EPOCHS * len(DATA) + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        loop(scheduler, step // len(DATA), step, None if step % (len(DATA) * scored_every) else 1.0)
    return rates


def engine_rates(make, options, stops=(), when=Every(epochs=1)):
    rates = []
    for stop in (*stops, 99):
        model = Weight()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        engine = Engine(TrainStep(model, optimizer, mean_loss))
        engine.attach(Schedule(make(optimizer), **options), Validate(DATA, when), Checkpoint("run", keep_last=1))
        script_scores(engine, lambda step: 1.0)
        seen = record(engine, Events.OPTIMIZER_STEPPED, lambda state: state.metrics["train/lr"])
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=stop), engine.terminate)
        engine.run(DATA, max_epochs=EPOCHS)
        rates += seen
    return rates


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.* is built for")
@pytest.mark.parametrize("stops", [(), range(1, 16)], ids=["straight", "resumed at every step"])
@pytest.mark.parametrize("name", CASES)
def test_the_rates_of_a_plain_loop(name, stops):
    make, options, loop = CASES[name]
    expected = plain_rates(make, loop)
    assert engine_rates(make, options, stops) == expected and len(set(expected)) > 2


def test_an_epoch_with_no_validation_still_warms_up():
    make = plateau(warmup_t=3)
    assert engine_rates(make, BY_METRIC, when=Every(epochs=2)) == plain_rates(make, timm_loop, 2)


@pytest.mark.parametrize(
    ("make", "options", "remedy"),
    [
        (cosine(), {}, "per='epoch', or build the scheduler with t_in_epochs=False"),
        (cosine(t_in_epochs=False), BY_EPOCH, "leave out per="),
        (cosine(t_in_epochs=False), BY_METRIC, "leave out per= and metric="),
        (plateau(), BY_EPOCH, "needs a metric"),
        (transformers.GreedyLR, {}, "needs a metric"),
        (named(diffusers, "linear"), BY_METRIC, "takes a score"),
    ],
)
def test_a_scheduler_that_would_be_called_wrongly_is_refused(make, options, remedy):
    with pytest.raises(ValueError, match=remedy):
        Schedule(make(torch.optim.SGD(Weight().parameters(), lr=1.0)), **options)


def test_a_scheduler_of_epochs_is_refused_scores_within_them():
    with pytest.raises(ValueError, match=r"Every\(epochs=1\)"):
        engine_rates(plateau(), BY_METRIC, when=Every(steps=3))


def test_adafactor_with_no_rate_of_its_own_resumes():
    for stop in (1, 99):
        model = Weight(1.0)
        optimizer = transformers.Adafactor(model.parameters())
        engine = Engine(TrainStep(model, optimizer, mean_loss))
        stop_at(engine.attach(Schedule(transformers.AdafactorSchedule(optimizer)), Checkpoint("run")), stop)
        engine.run(DATA, max_epochs=2)
    plain = Weight(1.0)
    assert_same(model, plain_training(plain, transformers.Adafactor(plain.parameters()), DATA * 2, loss_fn=mean_loss))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("build", "options", "length"),
    [
        (named(transformers, "cosine"), {}, 16),
        (named(transformers, "linear"), {}, 16),
        (named(diffusers, "polynomial"), {}, 16),
        (cosine(t_in_epochs=False), {}, 12),
        (cosine(t_in_epochs=False, warmup_prefix=True), {}, 14),
        (cosine(), BY_EPOCH, 12),
    ],
)
def test_a_length_that_is_not_the_runs_draws_a_warning(build, options, length):
    def run(epochs):
        model = Weight()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        Engine(TrainStep(model, optimizer, mean_loss)).attach(Schedule(build(optimizer), **options)).run(
            DATA[:1], epochs
        )

    run(length)
    with pytest.warns(UserWarning, match=f"built for {length} .* 30 times"):
        run(30)


@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer, total: transformers.get_cosine_schedule_with_warmup(optimizer, 2, total),
        lambda optimizer, total: timm.scheduler.CosineLRScheduler(optimizer, total, warmup_t=2, t_in_epochs=False),
    ],
)
def test_a_built_scheduler_is_resumed_and_stretched(build):
    def rates(folder, epochs, stop=None):
        model = Weight()
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1.0), mean_loss))
        seen = record(engine, Events.OPTIMIZER_STEPPED, lambda state: state.metrics["train/lr"])
        if stop:
            stop_at(engine, stop)
        engine.attach(Schedule(build), Checkpoint(folder)).run(DATA, epochs)
        return seen

    assert rates("run", 4, stop=3) + rates("run", 4) == rates("short", 4)
    assert rates("run", 8) == rates("long", 8)[8:]
