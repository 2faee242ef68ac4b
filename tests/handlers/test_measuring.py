import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from camshaft import Events
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, Compile, Profile, Throughput
from tests.support import assert_same, batched, plain_tokens, stop_at, token_engine, token_model, token_samples

SAMPLES = token_samples(8)
DATA = batched(SAMPLES, 2)


def test_throughput_across_a_resume(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        "camshaft.handlers.throughput.time", SimpleNamespace(time=lambda: clock.now, perf_counter=lambda: clock.now)
    )

    def wait(seconds):
        clock.now += seconds

    class Slow(list):
        def __iter__(self):
            return (wait(1) or batch for batch in super().__iter__())

    def run(stop):
        engine, _ = token_engine(Throughput(), Accumulate(2), Checkpoint("run"))
        engine.add_event_handler(Events.FORWARD_STARTED, lambda: wait(3))
        stop_at(engine, stop)
        return engine.run(Slow(DATA)).metrics

    run(stop=1)
    wait(100)
    metrics = {name.removeprefix("throughput/"): value for name, value in run(stop=9).items()}
    targets = [int((y != -100).sum()) for _, y in SAMPLES]
    assert (metrics["samples"], metrics["targets"]) == (8, sum(targets))
    assert (metrics["samples_per_second"], metrics["targets_per_second"]) == (4 / 8, sum(targets[4:]) / 8)
    assert (metrics["data_seconds"], metrics["compute_seconds"]) == (2, 6)
    assert (metrics["elapsed_seconds"], metrics["wall_seconds"]) == (16, 118)  # the replay read two batches


def trace_names(path="traces/rank_0.json"):
    return [event["name"] for event in json.loads(Path(path).read_text())["traceEvents"]]


def test_a_trace_names_the_phases_and_the_handlers():
    engine, model = token_engine(Profile(1, 2, "traces"), ClipGradients(0.1))
    before = engine.describe()
    engine.run(DATA)
    names = trace_names()
    for name in ("data", "forward", "backward", "optimizer", "GRADIENTS_READY/CLIP ClipGradients.clip"):
        assert names.count(name) == 2, name
    assert engine.describe() == before
    assert_same(model, plain_tokens(DATA, clip=0.1), 1e-15)


def test_a_trace_that_cannot_be_written_is_not_lost_in_silence():
    engine, _ = token_engine(Profile(1, 2, "traces"))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: Path("traces").rmdir())
    with pytest.warns(UserWarning, match="could not write"):
        engine.run(DATA)


def test_a_run_too_short_to_profile_says_so():
    with pytest.warns(UserWarning, match="nothing was recorded"):
        token_engine(Profile(9, 1))[0].run(DATA)


def counting_backend():
    torch.compiler.reset()
    graphs = []
    return graphs, lambda graph, inputs: graphs.append(graph) or graph.forward


def test_compile_really_compiles_and_keeps_the_keys():
    graphs, backend = counting_backend()
    engine, model = token_engine(Compile(backend=backend), Checkpoint("run"))
    engine.run(DATA)
    assert graphs
    assert_same(model, plain_tokens(DATA), 1e-14)
    assert set(load_file("run/step_00000004/model.safetensors")) == set(token_model().state_dict())
