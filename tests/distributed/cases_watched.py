"""A watched ignite evaluator as a score, on several ranks."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from ignite.engine import Engine as StockEngine
from ignite.engine import create_supervised_evaluator
from ignite.metrics import Loss, MeanAbsoluteError
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from camshaft import Engine, Events, Loader, load_model
from camshaft.handlers import EMA, Checkpoint, EarlyStopping, EventBus, GradientSync, Schedule, Shard, Validate
from tests.distributed.harness import case, rank, world
from tests.support import (
    Recorder,
    assert_same,
    batched,
    plain_training,
    stop_at,
    token_engine,
    token_loss,
    token_model,
    token_samples,
    weights,
)

SAMPLES = token_samples(8)
HELD_OUT = batched(token_samples(4, seed=2), 2)


def by_hand():
    model, best, misses = token_model(), None, 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    while misses < 3:
        plain_training(model, optimizer, batched(SAMPLES, 4))
        score = sum(token_loss(model(x), y).item() for x, y in HELD_OUT) / 2
        scheduler.step(score)
        best, misses = ((score, weights(model)), 0) if best is None or score < best[0] else (best, misses + 1)
    return model, best[1]


def pipeline(strategy, event, kind=Engine, *, evaluates=True, watches=True):
    bus = EventBus(sink := Recorder())
    engine, model = token_engine(strategy, bus, kind=kind, lr=0.5)
    evaluator = create_supervised_evaluator(model, {"loss": Loss(token_loss)})
    if watches:
        bus.watch(evaluator)
    if evaluates:
        engine.add_event_handler(event, lambda: (evaluator.run([HELD_OUT[rank()]]), model.train()))
    scheduler = ReduceLROnPlateau(engine.state.optimizers[0], factor=0.5, patience=0)
    engine.attach(Schedule(scheduler, metric="valid/loss"), EarlyStopping("valid/loss", 3))
    engine.attach(Checkpoint("run", keep_best=1, score="valid/loss"))
    return engine, model, sink


@case(
    2,
    epoch=(GradientSync, Events.EPOCH_COMPLETED, Engine),
    stock=(GradientSync, Events.ITERATION_COMPLETED(every=2), StockEngine),
    shard=(lambda: Shard(nn.Linear), Events.EPOCH_COMPLETED, Engine),
)
def a_watched_score_equals_one_process_across_a_resume(variant):
    strategy, event, kind = variant
    engine, _, _ = pipeline(strategy(), event, kind)
    stop_at(engine, 5)
    engine.run(Loader(SAMPLES, 2, shuffle=False), max_epochs=30)
    engine, model, _ = pipeline(strategy(), event, kind)
    engine.run(Loader(SAMPLES, 2, shuffle=False), max_epochs=30)
    last, best = by_hand()
    assert engine.state.stopped_early and engine.state.step > 5
    assert_same(model, last, 1e-12)
    load_model(loaded := token_model(seed=9), "run", which="best")
    assert_same(loaded, best, 1e-12)


@case(2, raw=False, averaged=True)
def the_best_of_a_sharded_model_has_the_weights_that_the_evaluator_saw(averaged):
    ema, bus, scores = EMA(0.5), EventBus(), []
    # Only the activation is a unit, so the weights are the root's, which stay gathered after an evaluation.
    engine, model = token_engine(Shard(nn.Tanh), ema, bus, Checkpoint("run", score="valid/loss"), lr=0.5)
    bus.watch(evaluator := create_supervised_evaluator(model, {"loss": Loss(token_loss)}))

    @engine.on(Events.EPOCH_COMPLETED)
    def evaluate():
        with ema.applied() if averaged else nullcontext():
            scores.append(evaluator.run([HELD_OUT[rank()]]).metrics["loss"])
        model.train()

    engine.run(Loader(SAMPLES, 2, shuffle=False), max_epochs=3)
    load_model(best := token_model(seed=9), "run", which="best")
    assert sum(token_loss(best(x), y).item() for x, y in HELD_OUT) / 2 == pytest.approx(min(scores), rel=1e-6)
    plain = token_model()
    plain_training(plain, torch.optim.SGD(plain.parameters(), lr=0.5), batched(SAMPLES, 4), epochs=3)
    assert_same(model, plain, 1e-12)


@case(2, epoch=Events.EPOCH_COMPLETED, iteration=Events.ITERATION_COMPLETED, step=Events.OPTIMIZER_STEPPED)
def a_watched_score_of_one_rank_is_refused_on_all(event):
    engine, _, _ = pipeline(GradientSync(), event, evaluates=rank() == 0)
    with pytest.raises(RuntimeError, match=r"valid/\.\.\. runs only on rank 0.*every rank"):
        engine.run(Loader(SAMPLES, 2), max_epochs=2)


@case(2)
def a_score_that_one_rank_has_watched_is_refused_before_the_first_step():
    engine, _, _ = pipeline(GradientSync(), Events.EPOCH_COMPLETED, evaluates=rank() == 0, watches=rank() == 0)
    with pytest.raises(ValueError, match="watched only on rank 0"):
        engine.run(Loader(SAMPLES, 2), max_epochs=2)
    assert engine.state.step == 0


@case(2)
def a_watched_evaluator_that_no_handler_reads_may_run_on_one_rank():
    bus = EventBus(sink := Recorder())
    engine, _ = token_engine(GradientSync(), bus)
    if rank() == 0:
        evaluator = StockEngine(lambda engine, batch: engine.state.metrics.update(score=batch))
        bus.watch(evaluator)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([7]))
    engine.run(Loader(SAMPLES, 2), max_epochs=2)
    assert sink.series("valid/score", "validation") == ({2: 7, 4: 7} if rank() == 0 else {})


def averaging(kind=StockEngine):
    evaluator = kind(lambda engine, batch: (batch, torch.zeros_like(batch)))
    MeanAbsoluteError().attach(evaluator, "mean")
    return evaluator


@case(2, 3)
def a_watched_evaluator_counts_each_sample_of_a_loader_once():
    engine, _ = token_engine(GradientSync(), bus := EventBus(), EarlyStopping("valid/mean", 3))
    bus.watch(evaluator := averaging())
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(Loader(torch.arange(13.0), 2)))
    assert engine.run(Loader(SAMPLES, 2), max_epochs=2).metrics["valid/mean"] == 6
    for size in range(1, 14):
        loader = Loader(range(size), 2, drop_last=size % 3 == 0)
        assert loader.batches_per_rank()[rank()] == sum(1 for _ in loader)


@case(2, sharded=(lambda: Shard(nn.Linear), 5), idle=(GradientSync, 2), camshaft=(GradientSync, 5))
def an_evaluator_that_cannot_count_each_sample_once_is_refused_on_all_ranks(variant):
    strategy, size = variant
    engine, _ = token_engine(strategy(), bus := EventBus(), lr=0)
    bus.watch(evaluator := averaging(Engine if variant == (GradientSync, 5) else StockEngine), "test")
    engine.add_event_handler(Events.STARTED, lambda: evaluator.run(Loader(torch.ones(size), 2)))
    with pytest.raises(ValueError, match=r"evaluator of test/\.\.\. cannot count each sample once.*se Validate"):
        engine.run(Loader(SAMPLES, 2))
    inputs, targets = batched(SAMPLES[:size], size)[0]
    loss = Validate(Loader(SAMPLES[:size], 2)).run(engine)["valid/loss"]
    assert loss == pytest.approx(token_loss(token_model()(inputs), targets).item(), abs=1e-12)


@case(2)
def an_unknown_ignite_engine_that_would_read_a_batch_twice_is_warned_of():
    token_engine(GradientSync())[0].run(Loader(SAMPLES, 4))
    loader = Loader(torch.arange(5.0), 2)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        averaging().run(loader)
    assert any("counts a batch twice" in str(each.message) for each in said) == (rank() == world() - 1)
    assert averaging().run(loader, epoch_length=loader.batches_per_rank()[rank()]).metrics["mean"] == 2
