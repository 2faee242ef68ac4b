"""What one rank asks for, all do."""

import signal
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from camshaft import CheckpointError, Events, Every, Loader
from camshaft.distributed.collectives import gather_json
from camshaft.handlers import (
    Accumulate,
    Checkpoint,
    ClipGradients,
    EarlyStopping,
    EventBus,
    GracefulStop,
    GradientSync,
    Profile,
    Seed,
    Validate,
)
from camshaft.storage import writer
from tests.distributed.cases_updates import SAMPLES, split_layers
from tests.distributed.harness import case, rank
from tests.support import Stream, gradients, record, token_engine, weight_engine


def own_data():
    return [gradients(1 + rank())] * 20


def on_rank_one(engine, event, action):
    if rank() == 1:
        engine.add_event_handler(event, lambda: action())


def saved():
    return sorted(int(path.name[5:]) for path in Path("run").glob("step_*"))


@case(2, during=(Events.FORWARD_STARTED(once=3), 3), after=(Events.ITERATION_COMPLETED(once=3), 4))
def a_stop(timing):
    engine, _ = weight_engine(GradientSync(), Checkpoint("run"))
    on_rank_one(engine, timing[0], engine.request_stop)
    assert [engine.run(own_data()).step] == saved() == [timing[1]]


@case(2)
def a_signal_to_one_rank_saves_on_all():
    engine, _ = weight_engine(GradientSync(), Checkpoint("run"), GracefulStop())
    on_rank_one(engine, Events.FORWARD_STARTED(once=3), lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        engine.run(own_data())
    assert saved() == [3]


@case(
    2,
    early=Events.BACKWARD_COMPLETED(once=2),
    late=Events.GRADIENTS_READY(lambda engine, _: engine.state.iteration == 2),
)
def a_skip(event):
    engine, model = weight_engine(GradientSync())
    on_rank_one(engine, event, engine.state.window.skip)
    assert engine.run(own_data()[:3]).step == 2 and model.w.item() == -3


@case(2)
def early_stopping():
    stopper = EarlyStopping("valid/loss", should_stop=lambda step, score: rank() == 1 and step == 4)
    engine, _ = weight_engine(GradientSync(), stopper, Validate(own_data()[:1], Every(steps=2)), Checkpoint("run"))
    assert [engine.run(own_data()).step] == saved() == [4] and engine.state.stopped_early


@case(2)
def saves_on_demand():
    checkpoint = Checkpoint("run")
    engine, _ = weight_engine(GradientSync(), checkpoint)
    on_rank_one(engine, Events.FORWARD_STARTED(once=3), checkpoint.request_save)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), lambda: checkpoint.save())
    engine.run(own_data())
    assert saved() == [3, 5, 20]


@case(2)
def a_save_that_fails_on_one_rank_fails_on_all():
    engine, _ = weight_engine(GradientSync(), Checkpoint("run", Every(steps=2)))
    failing = patch.object(writer, "save_file", side_effect=OSError("No space left")) if rank() else torch.enable_grad()
    with failing, pytest.raises(CheckpointError, match="No space left"):
        engine.run(own_data())
    assert saved() == []


@case(2, sized=(list, 1), stream=(Stream, 4))
def one_reduction_and_one_small_collective_a_step(kind):
    wrap, small = kind
    sync = GradientSync()
    engine, _ = weight_engine(
        sync, Accumulate(4), ClipGradients(1.0), EventBus(when=Every(steps=99)), Checkpoint("run"), GracefulStop()
    )
    profiler = torch.profiler.profile()
    engine.add_event_handler(Events.STEP_STARTED(once=2), lambda: profiler.start())
    engine.add_event_handler(Events.STEP_STARTED(once=4), lambda: profiler.stop())
    engine.run(wrap(own_data()))
    calls = Counter(event.name for event in profiler.events() if event.name.startswith("c10d::"))
    assert calls == {"c10d::allreduce_": 2, "c10d::send": 2 * small, "c10d::recv_": 2 * small}, calls


@case(2)
def the_check_finds_diverging_gradients():
    for factor in (1.01, float("nan")):
        engine, model = weight_engine(GradientSync(check=True))
        on_rank_one(engine, Events.GRADIENTS_READY, lambda model=model, factor=factor: model.w.grad.mul_(factor))
        with pytest.raises(RuntimeError, match="norms differ"):
            engine.run(own_data())


@case(2)
def mistakes_are_named():
    with pytest.raises(RuntimeError, match=r"Attach GradientSync\(\) or Shard\(\)"):
        weight_engine()[0].run(own_data())
    with pytest.warns(UserWarning, match="same batches"):
        weight_engine(GradientSync())[0].run([gradients(1)])
    with pytest.raises(RuntimeError, match="different learning rates"):
        weight_engine(GradientSync(), lr=1.0 + rank())[0].run(own_data())
    with pytest.raises(ValueError, match="peers need the same batches"):
        token_engine(split_layers())[0].run([SAMPLES[rank()]])


@case(2)
def one_trace_a_rank():
    weight_engine(GradientSync(), Profile(1, 1, "traces"))[0].run(own_data())
    assert "GradientSync" in Path(f"traces/rank_{rank()}.json").read_text()


@case(4)
def seeds_differ_over_data_ranks_and_are_shared_by_tensor_peers():
    for seed in ([Seed(1)], []):
        torch.manual_seed(rank())
        engine, _ = token_engine(split_layers(), GradientSync(), *seed)
        draws = record(engine, Events.STARTED, lambda _: torch.rand(()).item())
        engine.run(Loader(SAMPLES[:4], 2))
        first, peer, second, other_peer = gather_json(engine.state.layout, draws)
        assert first == peer != second == other_peer
