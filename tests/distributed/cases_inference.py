"""`evaluate` and `predict` on several ranks equal one call of the model in one process."""

import contextlib
import io
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ignite.metrics import ConfusionMatrix
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.data import DataLoader

from camshaft import Engine, Events, Loader, TrainStep, evaluate, predict
from camshaft.distributed.layout import current_layout
from camshaft.handlers import Accumulate, EnsembleGather, GradientSync, Shard, TensorParallel, ToDevice, Validate
from camshaft.inference import meeting
from camshaft.kit import gather_json
from tests.distributed.harness import case, rank, world
from tests.inference.sources import SOURCES
from tests.support import (
    Stream,
    assert_same,
    batched,
    plain_tokens,
    token_engine,
    token_loss,
    token_model,
    token_samples,
)

SAMPLES = token_samples(7)
ROWS = torch.arange(14.0).view(7, 2)


def check(model, plain, make, samples=SAMPLES, **options):
    inputs, targets = batched(samples, len(samples))[0]
    matrix = ConfusionMatrix(5, output_transform=lambda output: (output["y_pred"][:, 0], output["y"][:, 0]))
    scores = evaluate(model, make(samples, 2), token_loss, metrics={"matrix": matrix}, **options)
    assert scores["loss"] == pytest.approx(token_loss(plain(inputs), targets).item(), abs=1e-12)
    assert scores["matrix"].sum() == len(samples)
    outputs = predict(model, make(samples, 2), **options)
    torch.testing.assert_close(outputs, plain(inputs).detach(), rtol=0, atol=1e-12)


def written_everywhere(model, data, **options):
    own = []
    predict(model, data, write=lambda indices, rows: own.extend(zip(indices, rows.tolist(), strict=True)), **options)
    everyones = gather_json(current_layout(), own)
    return sorted(pair for pairs in everyones for pair in pairs), len(own)


@case(2, 3, whole=False, sharded=True)
def any_data_is_predicted_and_scored_once(sharded):
    """With a single sample, the other ranks have no batch."""
    model, handlers = token_model(), [ToDevice("cpu"), Shard(nn.Linear)] if sharded else []
    for name, make in SOURCES.items():
        for samples in SAMPLES, SAMPLES[:1]:
            try:
                check(model, token_model(), make, samples, handlers=handlers)
            except Exception as error:
                error.add_note(f"{name}, with {len(samples)} samples")
                raise
    assert hasattr(model[0].weight, "full_tensor") == sharded


@case(2, 3)
def each_sample_is_written_once_on_one_rank():
    for name, make in SOURCES.items():
        pairs, own = written_everywhere(nn.Identity(), make(list(ROWS), 2))
        assert pairs == [list(pair) for pair in enumerate(ROWS.tolist())] and 0 < own < 7, name


@case(2, 3, stream=Stream, listed=list, dataset=lambda batches: DataLoader(torch.cat(batches), 2))
def data_of_each_ranks_own_is_scored_and_written_but_has_no_order(wrap):
    data = wrap(list(ROWS[rank() :: world()].split(2)))
    assert evaluate(nn.Identity(), data, nn.L1Loss(), forward=lambda _, x: (x, 0 * x)) == {"loss": pytest.approx(6.5)}
    with pytest.raises(ValueError, match=r"different data.*whole data.*write="):
        predict(nn.Identity(), data)
    assert written_everywhere(nn.Identity(), data)[0] == [list(pair) for pair in enumerate(ROWS.tolist())]


@dataclass
class Found:
    boxes: list
    text: list
    scores: torch.Tensor


@case(2)
def outputs_of_any_structure_reach_every_rank():
    def forward(model, x):
        boxes = [{"box": torch.ones(int(row[0]), 4)} for row in x]
        return {"found": Found(boxes, [f"row {row[0]}" for row in x], x.bfloat16()), "nothing": None}

    found, expected = predict(nn.Identity(), Loader(ROWS, 2, shuffle=True), forward=forward), forward(None, ROWS)
    assert found["nothing"] is None and found["found"].text == expected["found"].text
    for field in "boxes", "scores":
        torch.testing.assert_close(getattr(found["found"], field), getattr(expected["found"], field))
    names = np.array([f"row {row[0]}" for row in ROWS])
    named = predict(nn.Identity(), Loader(range(len(ROWS)), 2), forward=lambda _, rows: names[rows.numpy()])
    assert named.tolist() == names.tolist()
    with pytest.raises(TypeError, match="object cannot be sent to the other ranks, since nothing is pickled"):
        predict(nn.Identity(), Loader(ROWS, 2), forward=lambda _, x: [object() for _ in x])


@case(
    2,
    synced=GradientSync,
    sharded=lambda: Shard(nn.Linear),
    split=lambda: TensorParallel({"0": ColwiseParallel(), "3": RowwiseParallel()}, 2),
)
def a_model_is_usable_during_its_run_and_after_it(make):
    handlers, samples = [make(), ToDevice("cpu")], token_samples(16)
    engine, model = token_engine(Accumulate(2), *handlers)
    per_update = 4 if isinstance(handlers[0], TensorParallel) else 8

    @engine.on(Events.ITERATION_COMPLETED)
    def look():
        plain = plain_tokens(batched(samples, per_update)[: engine.state.step])
        check(model, plain, Loader, handlers=handlers if engine.state.iteration % 2 else [])
        if isinstance(handlers[0], GradientSync):
            predict(model, Loader(SAMPLES, 2), handlers=[ToDevice("cpu", torch.float32)])
            if rank() == 0:
                check(model, plain, Loader, alone=True, handlers=handlers)

    engine.run(Loader(samples, 2))
    plain = plain_tokens(batched(samples, per_update))
    assert_same(model, plain, 1e-12)
    check(model, plain, batched)
    if not isinstance(handlers[0], GradientSync):
        with pytest.raises(ValueError, match="only a part of the model"):
            predict(model, Loader(SAMPLES, 2), alone=True)


@case(2)
def a_call_with_another_layout_leaves_the_runs_own():
    engine, model = token_engine(GradientSync())

    @engine.on(Events.ITERATION_COMPLETED)
    def look():
        members = predict(nn.Identity(), Loader(ROWS, 3), forward=lambda _, x: x + rank(), handlers=[EnsembleGather()])
        assert members.equal(torch.cat([ROWS, ROWS + 1], 1))

    engine.run(Loader(SAMPLES, 1))
    assert_same(model, plain_tokens(batched(SAMPLES, 2)), 1e-12)
    pairs, _ = written_everywhere(nn.Identity(), [ROWS], forward=lambda _, x: x + rank(), handlers=[EnsembleGather()])
    assert [index for index, _ in pairs] == list(range(7))
    with pytest.raises(ValueError, match="peers need the same batches"):
        predict(nn.Identity(), SOURCES["distributed sampler"](ROWS, 2), handlers=[EnsembleGather()])


@case(2)
def a_rank_that_calls_by_itself_is_told_how_to_work_alone():
    model = token_model()
    check(model, model, Loader)
    if rank() == 0:
        said = io.StringIO()
        with (
            patch.object(meeting, "_SECONDS_BEFORE_NOTICE", 0.01),
            contextlib.redirect_stderr(said),
            pytest.raises(RuntimeError, match=r"ranks \[1\] did not call predict within 0.3 seconds.*alone=True"),
        ):
            predict(model, Loader(SAMPLES, 2), handlers=[GradientSync(timeout=0.3)])
        assert "Rank 0 is waiting for the other ranks" in said.getvalue()
        for name in "shuffled loader", "shuffled dataloader", "stream":
            check(model, model, SOURCES[name], alone=True)
        with pytest.raises(ValueError, match="only a part of the data"):
            evaluate(model, SOURCES["distributed sampler"](SAMPLES, 2), token_loss, alone=True)
    dist.barrier()
    check(model, model, Loader)


@case(2)
def ranks_that_differ_where_they_must_not_are_refused():
    model = token_model(seed=rank())
    with pytest.raises(ValueError, match=r"different weights.*GradientSync"):
        predict(model, Loader(SAMPLES, 2))
    check(model, token_model(), Loader, handlers=[GradientSync()])
    with pytest.raises(ValueError, match="differ later"):
        predict(nn.Identity(), Stream([ROWS, ROWS + rank(), ROWS]))
    with pytest.raises(ValueError, match="cannot tell whether the ranks have the same data"):
        predict(nn.Identity(), [[object()]])


@case(2, 3, whole=GradientSync, sharded=lambda: Shard(nn.Linear))
def max_batches_counts_the_batches_of_all_ranks(sync):
    model, plain, batches = token_model(), token_model(), batched(SAMPLES, 1)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), token_loss)).attach(sync())
    for limit in 1, 3, 4, 9:
        inputs, targets = batched(SAMPLES[:limit], 7)[0]
        own = batches[rank() :: world()]
        for data in Loader(SAMPLES, 1), Stream(own), own, batches, Stream(batches), DataLoader(SAMPLES):
            loss = Validate(data, max_batches=limit).run(engine)["valid/loss"]
            assert loss == pytest.approx(token_loss(plain(inputs), targets).item(), abs=1e-12)
    if sync is GradientSync:  # a rank whose stream is empty must stop with the others
        loss = Validate(Stream(batches if rank() == 0 else []), max_batches=1).run(engine)["valid/loss"]
        assert loss == pytest.approx(token_loss(plain(batches[0][0]), batches[0][1]).item(), abs=1e-12)


@case(2, own=False, within_a_window=True)
def the_first_ranks_buffers_serve_for_the_call_and_the_run_keeps_its_own(broadcasts):
    def trained(looks):
        torch.manual_seed(0)
        model, sync = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)), GradientSync(broadcast_buffers=broadcasts)
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss()))

        def look():
            firsts = gather_json(engine.state.layout, model.eval()(ROWS).tolist())
            model.train()
            assert firsts[0] != firsts[1]
            for handlers in [], [ToDevice("cpu", torch.float64)], [sync]:
                outputs = predict(model, Loader(ROWS, 1), handlers=handlers)
                torch.testing.assert_close(outputs.float(), torch.tensor(firsts[0]))

        if looks:
            engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), look)
        engine.attach(sync, Accumulate(2)).run(Loader([(row, row) for row in ROWS.repeat(2, 1)[:8]], 2))
        return model

    assert_same(trained(True), trained(False))
