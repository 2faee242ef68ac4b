import gc
import subprocess
import sys
import weakref

import pytest
import torch
from ignite.engine import Engine as StockEngine
from torch.utils.data import DataLoader

from camshaft import Engine, Events, Every
from camshaft.data.randomness import seed_host
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, EventBus, Validate
from tests.support import (
    Augmented,
    Stream,
    assert_same,
    batched,
    gradients,
    plain_training,
    record,
    stop_at,
    token_engine,
    token_model,
    token_samples,
    weight_engine,
)


def all_events(engine):
    seen = []
    for event in Events:
        if event not in (Events.INTERRUPT, Events.DATALOADER_STOP_ITERATION):
            engine.add_event_handler(event, lambda *args, name=event.name, **kwargs: seen.append(name))
    return seen


def test_the_exact_sequence_of_events():
    engine, _ = weight_engine(Accumulate(2), Validate([gradients(1)]))
    seen = all_events(engine)
    engine.run([gradients(1), gradients(1), gradients()])
    fetch = ["GET_BATCH_STARTED", "GET_BATCH_COMPLETED", "ITERATION_STARTED"]
    passes = ["FORWARD_STARTED", "FORWARD_COMPLETED", "BACKWARD_STARTED", "BACKWARD_COMPLETED"]
    assert seen == [
        *["STARTED", "EPOCH_STARTED"],
        *[*fetch, "STEP_STARTED", *passes, "ITERATION_COMPLETED"],
        *[*fetch, *passes, "GRADIENTS_READY", "OPTIMIZER_STEPPED", "ITERATION_COMPLETED"],
        *[*fetch, "STEP_STARTED", *passes, "GRADIENTS_READY", "STEP_SKIPPED", "ITERATION_COMPLETED"],
        *["VALIDATION_STARTED", "VALIDATION_BATCH_READ", "VALIDATION_FORWARD_STARTED", "VALIDATION_FORWARD_COMPLETED"],
        *["VALIDATION_COMPLETED", "EPOCH_COMPLETED", "RUN_ENDING", "COMPLETED"],
    ]


@pytest.mark.parametrize("own_generator", [False, True])
def test_with_nothing_attached_it_is_a_bare_loop_bit_for_bit(own_generator):

    def loader():
        seed_host(3)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        return DataLoader(Augmented(token_samples(10)), 3, shuffle=True, generator=generator)

    engine, model = token_engine(dropout=0.3, optimizer=torch.optim.AdamW)
    engine.run(loader(), max_epochs=3)
    bare = token_model(dropout=0.3)
    assert_same(model, plain_training(bare, torch.optim.AdamW(bare.parameters(), lr=0.1), loader(), epochs=3))


@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize(
    ("limits", "ends"),
    [
        ({}, (1, 3)),
        ({"max_epochs": 2}, (2, 6)),
        ({"max_steps": 7}, (3, 7)),
        ({"max_iters": 4}, (2, 4)),
        ({"max_epochs": 2, "max_steps": 9}, (2, 6)),
        ({"max_epochs": 4, "epoch_length": 2}, (4, 8)),
    ],
)
def test_limits(wrap, limits, ends):
    engine, _ = weight_engine()
    batches = record(engine, Events.ITERATION_STARTED, lambda state: state.batch[0].item())
    state = engine.run(wrap([gradients(0), gradients(1), gradients(2)]), **limits)
    assert (state.epoch, state.step) == ends
    assert batches == [index % 3 for index in range(ends[1])]


def test_filters_count_steps():
    engine, _ = weight_engine(Accumulate(2))
    started = record(engine, Events.STEP_STARTED(every=2), lambda state: state.step + 1)
    stepped = record(engine, Events.OPTIMIZER_STEPPED(every=2))
    engine.run([gradients(1)] * 14)
    assert started == stepped == [2, 4, 6]


def test_a_finished_engine_starts_over_and_an_interrupted_one_carries_on():
    data = DataLoader(token_samples(10), 2, shuffle=True)
    straight, expected = token_engine(Accumulate(2), dropout=0.2)
    straight.run(data, max_epochs=3)
    torch.manual_seed(0)
    engine, model = token_engine(Accumulate(2), dropout=0.2)
    stop_at(engine, 4)
    assert engine.run(data, max_epochs=3).step == 4
    torch.rand(5)
    assert engine.run(data).step == 9
    assert_same(model, expected)
    assert engine.run(data, max_epochs=1).step == 3


def test_a_stop_finishes_the_window_and_keeps_a_one_shot_iterators_place():
    engine, model = weight_engine(Accumulate(2))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: engine.request_stop())
    data = iter([gradients(value) for value in (1, 3, 10, 30)])
    assert engine.run(data).iteration == 2
    assert engine.run(data).iteration == 4
    assert model.w.item() == -22


def test_terminate_epoch_closes_the_window_first():
    engine, _ = weight_engine(Accumulate(2))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: engine.terminate_epoch())
    ends = record(engine, Events.EPOCH_COMPLETED, lambda state: state.iteration)
    assert engine.run([gradients(1)] * 6, max_epochs=2).step == 5
    assert ends == [4, 10]


def test_an_exception_is_heard_once_and_never_swallowed():
    engine, _ = weight_engine()
    heard = []
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: heard.append(error))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run([gradients(1)])
    assert len(heard) == 1
    with pytest.warns(UserWarning, match="start over"), pytest.raises(ZeroDivisionError):
        engine.run([gradients(1)])


def test_old_predictions_are_freed_with_no_garbage_collector():
    engine, _ = token_engine(Accumulate(2), ClipGradients(1.0), EventBus(when=Every(steps=50)))
    predictions = record(engine, Events.FORWARD_COMPLETED, lambda state: weakref.ref(state.prediction))
    outputs = record(engine, Events.ITERATION_COMPLETED, lambda state: weakref.ref(state.output["y_pred"]))
    alive = record(engine, Events.ITERATION_STARTED, lambda _: sum(ref() is not None for ref in predictions + outputs))
    gc.disable()
    try:
        engine.run(batched(token_samples(20), 2))
    finally:
        gc.enable()
    assert alive == [0] * 10


class WrongLength(list):
    def __init__(self, items, length):
        super().__init__(items)
        self.length = length

    def __len__(self):
        return self.length


@pytest.mark.parametrize(
    ("data", "limits", "message"),
    [
        ([], {}, "data is empty"),
        (Stream([]), {"max_steps": 3}, "data is empty"),
        (iter([gradients(1)]), {"max_epochs": 2}, "one-shot iterator"),
        (WrongLength([gradients(1)], 2), {}, r"len\(data\) is 2, but the data ended after 1"),
        (WrongLength([gradients(1)] * 2, 1), {}, "has more"),
        ([gradients(1)], {"max_steps": 0}, "max_steps must be a whole number"),
        (3, {}, "something to iterate"),
        ([gradients()] * 50, {"max_steps": 1}, "would never be reached.*no targets"),
    ],
)
def test_bad_data(data, limits, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        weight_engine()[0].run(data, **limits)


def test_what_it_lacks_of_ignite_raises():
    engine = Engine(lambda engine, batch: None)
    for call in (engine.interrupt, lambda: engine.set_data([]), lambda: engine.on(Events.INTERRUPT)(print)):
        with pytest.raises(NotImplementedError):
            call()


def test_importing_loads_nothing_optional():
    code = "import sys, camshaft, camshaft.sinks, camshaft.ensemble, camshaft.checks; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"mlflow", "wandb", "tensorboard", "xarray", "matplotlib", "transformers", "torchmetrics"} & set(loaded)


class Packed:
    """A batch sampler that packs 12 samples into another number of batches in each epoch."""

    calls = batches = ()

    def set_epoch(self, epoch):
        self.calls, self.batches = (*self.calls, epoch), torch.arange(12).tensor_split([4, 6, 2][epoch])

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (batch.tolist() for batch in self.batches)


@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize("stops", [(), (4, 7)])
def test_a_length_that_changes_in_set_epoch_is_followed(kind, stops):
    seen = []
    for stop in (*stops, 99):
        engine, _ = weight_engine(Checkpoint("run"), kind=kind)
        stop_at(engine, stop)
        seen.append(record(engine, Events.ITERATION_STARTED, lambda state: state.batch[0].tolist()))
        (sampler := Packed()).batches = [None] * 4
        state = engine.run(DataLoader([(float(n), 0.0) for n in range(12)], batch_sampler=sampler), max_epochs=3)
    assert [sample for part in seen for batch in part for sample in batch] == list(range(12)) * 3
    assert state.total_steps == state.step == 12 and (stops or sampler.calls == (0, 1, 2))


@pytest.mark.parametrize("kind", [Engine, StockEngine])
def test_runs_on_one_generator_lose_no_batch_to_reading_ahead(kind):
    engine, _ = weight_engine(Accumulate(1), kind=kind)
    data, seen = (gradients(n) for n in range(9)), record(engine, Events.ITERATION_STARTED, lambda s: s.batch[0].item())
    for _ in range(3):
        engine.run(data, epoch_length=2)
    assert seen == list(range(6))


def test_a_rate_that_is_a_tensor_stays_the_users_tensor_when_a_run_carries_on():
    (engine, model), data = weight_engine(lr=(rate := torch.tensor(2.0))), [gradients(1)] * 2
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: rate.mul_(0.5))
    stop_at(engine, 1)
    engine.run(data, max_epochs=2)
    engine.run(data)
    assert model.w.item() == -(1 + 1 + 0.5 + 0.5)
