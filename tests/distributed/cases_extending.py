"""Users' own handlers and steps on real ranks, and skips that one rank asks for."""

import math
import warnings
from collections import Counter

import pytest
import torch
from ignite.engine import create_supervised_trainer
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from camshaft import Engine, Events, Every, Handler, Loader, Phase, TrainStep, adopt, on
from camshaft import handlers as h
from camshaft.kit import Scores, gather_json, run_of, same_on_all_ranks
from tests.distributed.cases_agreement import on_rank_one, own_data
from tests.distributed.cases_updates import SAMPLES
from tests.distributed.harness import case, rank, world
from tests.support import (
    Augmented,
    Recorder,
    assert_same,
    batched,
    copy_of_the_handlers,
    from_the_docs,
    gradients,
    plain_sam,
    plain_tokens,
    record,
    renamed,
    token_engine,
    token_loss,
    token_model,
    token_samples,
    weight_engine,
    weights,
)

SYNCS = {"ddp": h.GradientSync, "shard": lambda: h.Shard(nn.Linear), "own": lambda: from_the_docs("AllReduce")()}


@case(2, own=False, wrapped=True)
def a_loaders_length_is_not_that_of_an_earlier_runs_layout(wrapped):
    split, _ = token_engine(h.TensorParallel({"0": ColwiseParallel(), "3": RowwiseParallel()}, 2))
    split.run(loader := Loader(token_samples(8), 2))
    assert len(loader) == 4
    model = nn.parallel.DistributedDataParallel(token_model()) if wrapped else token_model()
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss))
    engine.attach(h.Accumulate(1) if wrapped else SYNCS["own"]())
    assert len(loader) == engine.run(loader).step == 2


@case(2, 3, step=False, adopted=True)
def the_sync_of_the_docs_equals_one_process(adopted):
    if adopted:
        model = token_model(seed=rank())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, window = adopt(create_supervised_trainer(model, optimizer, token_loss), model, optimizer), 1
    else:
        (engine, model), window = token_engine(h.Accumulate(2), seed=rank()), 2
    engine.attach(SYNCS["own"](), h.ClipGradients(0.3)).run(Loader(SAMPLES, 2), max_epochs=2)
    assert_same(model, plain_tokens(batched(SAMPLES, 2 * window * world()), epochs=2, clip=0.3), 1e-11)


@case(2, **SYNCS)
def the_sam_of_the_docs_equals_one_process(sync):
    for dtype, tolerance in ((torch.float64, 1e-11), (torch.float32, 3e-4)):
        samples, model, precision = token_samples(29, dtype), token_model(dtype), h.MixedPrecision("fp16")
        engine = Engine(from_the_docs("SAM")(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss))
        windows = batched(samples, 8)
        if dtype == torch.float32:
            samples[10][0][0, 0] = math.nan  # on the second rank
            engine.attach(precision)
            del windows[1]
        state = engine.attach(sync(), h.Accumulate(2), h.ClipGradients(0.3)).run(Loader(samples, 2))
        assert (state.step, precision.scale) == ((4, 128) if dtype == torch.float64 else (3, 64))
        assert_same(model, plain_sam(token_model(dtype), windows, clip=0.3)[0], tolerance)


class CountsCleanSteps(Handler):
    """A user's handler that goes by `skipped`, and makes a collective under sharding."""

    norms = ()

    @on(Events.GRADIENTS_READY, phase=Phase.DECIDE)
    def note(self, engine):
        if not engine.state.window.skipped:
            self.norms += (engine.state.window.gradient_norm().item(),)


def skipper(event, phase, ranks):
    class Skips(Handler):
        @on(event, phase=phase)
        def skip(self, engine):
            if rank() in ranks and engine.state.iteration == 2:
                engine.state.window.skip("a spike")

    return Skips(name="A skipper")


@case(2, **SYNCS)
def a_skip_on_one_rank_is_a_skip_on_all_at_any_point(sync):
    def run(event, phase, *, asks, listens):
        sink, precision, users = Recorder(), h.MixedPrecision("fp16", growth_interval=2), CountsCleanSteps()
        others = h.ClipGradients(0.3), h.GuardNonFinite(), h.EventBus(sink, when=Every(steps=1)), h.EMA()
        engine, model = token_engine(sync(), precision, users, *others, dtype=torch.float32)
        if rank() in listens:
            engine.attach(skipper(event, phase, asks))
        reasons = record(engine, Events.STEP_SKIPPED, lambda state: state.window.skipped)
        state = engine.run(Loader(token_samples(16, torch.float32), 2))
        outcome = [state.step, reasons, precision.state_dict(), users.norms]
        assert outcome[:3] == [3, ["a spike"], {"scale": 256, "clean_steps": 1}]
        assert len(set(map(str, gather_json(state.layout, outcome)))) == 1
        return weights(model), users.norms

    early = [
        (event, Phase.DEFAULT) for event in (Events.STEP_STARTED, Events.BACKWARD_STARTED, Events.BACKWARD_COMPLETED)
    ]
    late = [
        (Events.GRADIENTS_READY, phase) for phase in (Phase.PLACE, Phase.SYNC, Phase.GUARD, Phase.CLIP, Phase.AGREE)
    ]
    expected = run(*early[0], asks=(0, 1), listens=(0, 1))
    for place in early + late:
        for listens in ((0, 1), (1,)):
            assert_same(run(*place, asks=(1,), listens=listens), expected)


@case(2)
def a_listener_that_is_added_during_the_run_may_skip_too():
    engine, model = weight_engine(h.Shard(), h.EventBus(when=Every(steps=1)))
    add = lambda: engine.add_event_handler(Events.GRADIENTS_READY, engine.state.window.skip, "late")  # noqa: E731
    on_rank_one(engine, Events.ITERATION_STARTED(once=3), add)
    assert (engine.run(own_data()[:4]).skipped_steps, weights(model)["w"].item()) == (2, -3)


@case(2)
def a_skip_that_no_agreement_follows_raises_and_its_remedy_works():
    engine, model = weight_engine(h.GradientSync())
    model.w.register_hook(lambda gradient: engine.state.window.skip())
    with pytest.raises(RuntimeError, match="from a listener of BACKWARD_COMPLETED"):
        engine.run(own_data()[:1])
    engine, model = weight_engine(h.GradientSync())
    on_rank_one(engine, Events.BACKWARD_COMPLETED, engine.state.window.skip)
    assert engine.run(own_data()[:1]).skipped_steps == 1


@case(2)
def a_false_mark_is_found_out():
    class Lies(Handler):
        @on(Events.GRADIENTS_READY)
        @same_on_all_ranks
        def skip(self, engine):
            if rank() == 1:
                engine.state.window.skip()

    with pytest.raises(RuntimeError, match="marked same_on_all_ranks"):
        weight_engine(h.GradientSync(), Lies())[0].run(own_data()[:2])


@case(2)
def only_an_unmarked_listener_costs_a_collective():
    class Unmarked(h.ClipGradients):
        def _clip(self, engine):
            super()._clip(engine)

    def gathers_a_step(handlers, clip):
        rest = handlers.MixedPrecision("fp16"), handlers.GuardNonFinite(), handlers.WarmupCosine(), handlers.EMA()
        engine, _ = weight_engine(handlers.GradientSync(), clip(1.0), handlers.EventBus(when=Every(steps=99)), *rest)
        profiler = torch.profiler.profile()
        engine.add_event_handler(Events.STEP_STARTED(once=2), lambda: profiler.start())
        engine.add_event_handler(Events.STEP_STARTED(once=3), lambda: profiler.stop())
        engine.run(own_data()[:4])
        return Counter(event.name for event in profiler.events())["c10d::send"]

    copies = copy_of_the_handlers(f"rank{rank()}")
    found = (
        gathers_a_step(h, h.ClipGradients),
        gathers_a_step(copies, copies.ClipGradients),
        gathers_a_step(h, Unmarked),
    )
    assert found == (1, 1, 2)


@case(2)
def a_request_of_one_rank_is_taken_by_all_in_the_same_step():
    engine, _ = weight_engine(h.GradientSync())
    on_rank_one(engine, Events.FORWARD_STARTED(once=2), lambda: run_of(engine).ask("a picture"))
    taken = record(engine, Events.ITERATION_COMPLETED, lambda _: run_of(engine).take("a picture"))
    engine.run(own_data()[:3])
    assert taken == [False, True, False]


@case(2)
def a_reported_value_is_averaged_over_ranks_without_the_filler():
    engine, _ = weight_engine(h.GradientSync(), h.Accumulate(2), h.EventBus(sink := Recorder()))
    window = engine.state.window
    engine.add_event_handler(Events.FORWARD_STARTED, lambda: window.report("x", engine.state.batch[0].mean()))
    engine.add_event_handler(Events.FORWARD_STARTED, lambda: window.report("y", engine.state.batch[0].mean(), count=1))
    engine.run([[gradients(1, 1, 1), gradients(3)], [gradients(14)]][rank()])
    assert (sink.series("train/x"), sink.series("train/y")) == (({}, {}) if rank() else ({1: 4}, {1: 6}))


@case(2, ddp="ddp", shard="shard", tensor="tensor", ensemble="ensemble")
def copies_of_all_handlers_under_random_names_give_the_same_bits(strategy):
    def loss_fn(logits, targets):
        return token_loss(logits.mean(1) if strategy == "ensemble" else logits, targets)

    def run(package, names, stop=99):
        model, sink = token_model(torch.float32, dropout=0.2), Recorder()
        optimizer, when = torch.optim.AdamW(model.parameters(), lr=0.05), Every(steps=2)
        samples = token_samples(21, torch.float32)
        samples[9][0][0, 0] = math.nan
        spread = {
            "ddp": [package.GradientSync(check=True), package.WarmupCosine()],
            "shard": [package.Shard(nn.Linear), package.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 2))],
            "tensor": [package.TensorParallel({"0": ColwiseParallel(), "3": RowwiseParallel()}, 2)],
            "ensemble": [package.EnsembleGather(repeat=2), package.GradientSync(), package.Compile(backend="eager")],
        }
        attached = [
            *spread[strategy],
            *(package.Accumulate(2), package.ClipGradients(0.3), package.MixedPrecision("fp16", growth_interval=2)),
            *(package.GuardNonFinite(1), package.EMA(0.5), package.Seed(0), package.ToDevice("cpu")),
            *(package.Validate(Loader(samples[:5], 2), when), package.EarlyStopping("valid/loss", 9)),
            *(package.Checkpoint(f"run{names}", when, keep_best=1, score="valid/loss"), package.GracefulStop()),
            *(package.Throughput(), package.Profile(0, 1), package.EventBus(sink, when=Every(steps=1))),
        ]
        engine = Engine(TrainStep(model, optimizer, loss_fn)).attach(*(renamed(attached, names) if names else attached))
        engine.add_event_handler(Events.STEP_STARTED(once=stop), lambda: engine.request_stop())
        engine.run(Loader(Augmented(samples), 2), max_epochs=2)
        return weights(model), sink.series("train/loss"), sink.series("valid/loss", "validation")

    warnings.filterwarnings("ignore", ".*the same members")  # in eval mode, dropout makes no noise
    expected, copies = run(h, 0), copy_of_the_handlers(f"rank{rank()}")
    for names in (1, 2, 3):
        first, second = run(copies, names, stop=3), run(copies, names)
        assert_same((second[0], first[1] | second[1], first[2] | second[2]), expected)


@case(2)
def a_validator_whose_ranks_differ_is_warned_of_and_the_first_rank_decides():
    class Differs(Handler):
        def offered_scores(self):
            return Scores(["score"], Every(steps=1))

        @on(Events.ITERATION_COMPLETED, phase=Phase.VALIDATE)
        def validate(self, engine):
            run_of(engine).report_validation({"score": engine.state.step * (2 * rank() - 1)})

    engine, _ = weight_engine(h.GradientSync(), Differs(), h.EarlyStopping("score", 1))
    with pytest.warns(UserWarning, match="different values of score"):
        assert engine.run(own_data()[:4]).step == 4
