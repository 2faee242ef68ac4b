"""Drawn combinations on real ranks, against plain torch in one process. COMBINATIONS sets how many."""

import contextlib
import math
import os
import shutil
import warnings
from datetime import timedelta
from pathlib import Path

import hypothesis
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import strategies as st
from ignite.engine import Engine as StockEngine
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from camshaft import Engine, Events, Every, Handler, Loader, Phase, TrainStep, adopt, on
from camshaft import handlers as h
from camshaft.distributed.launch import join
from camshaft.distributed.layout import Layout
from camshaft.kit import gather_json
from tests.distributed.harness import case, rank, world
from tests.support import (
    Recorder,
    Stream,
    assert_same,
    batched,
    from_the_docs,
    renamed,
    token_loss,
    token_model,
    token_samples,
)

STRATEGIES = {
    "ddp": lambda: h.GradientSync(timeout=60),
    "ddp_unused": lambda: h.GradientSync(find_unused_parameters=True, check=True, timeout=60),
    "shard": lambda: h.Shard(nn.Linear, timeout=60),
    "shard_once": lambda: h.Shard(reduce_every_batch=False, timeout=60),
    "own": lambda: from_the_docs("AllReduce")(),
}
PLACES = [
    *((event, Phase.DEFAULT) for event in (Events.STEP_STARTED, Events.FORWARD_COMPLETED, Events.BACKWARD_COMPLETED)),
    *((Events.GRADIENTS_READY, phase) for phase in (Phase.PLACE, Phase.GUARD, Phase.DEFAULT, Phase.FINISH)),
]
BREAKS = [Events.GET_BATCH_STARTED, Events.FORWARD_STARTED, Events.BACKWARD_COMPLETED, Events.ITERATION_COMPLETED]
BREAKS += [Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.VALIDATION_COMPLETED, Events.OPTIMIZER_STEPPED]


def recipes():
    ranks, some = st.integers(0, world() - 1), lambda most: st.lists(st.integers(0, 19), max_size=most)
    return st.fixed_dictionaries(
        {
            "strategy": st.sampled_from([*STRATEGIES, *["tensor"] * (world() == 2)]),
            "data": st.sampled_from(["lists", "streams", "Loader"]),
            "shares": st.lists(st.integers(1, 7), min_size=world(), max_size=world()),
            "batch": st.integers(1, 3),
            "window": st.integers(1, 3),
            "epochs": st.integers(1, 2),
            "ignored": some(8),
            "nan": some(2),
            "terms": st.booleans(),
            "stock": st.booleans(),
            "handlers": st.lists(st.sampled_from(["clip", "ema", "validate", "throughput"]), unique=True),
            "every": st.tuples(st.integers(1, 3), st.integers(1, 3)),
            "names": st.integers(0, 99),
            "skips": st.lists(st.tuples(st.integers(0, 5), ranks, st.integers(0, len(PLACES) - 1)), max_size=2),
            "breaks": st.lists(
                st.tuples(
                    st.sampled_from(["request_stop", "terminate", "crash"]),
                    st.integers(0, len(BREAKS) - 1),
                    st.integers(1, 5),
                    ranks,
                ),
                max_size=2,
            ),
        }
    )


def draw(number):
    """The ranks cannot shrink a failure together, so the first one draws all the recipes beforehand."""
    drawn = []

    @hypothesis.seed(int(os.environ.get("SEED", 0)))
    @hypothesis.settings(
        max_examples=number, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(recipes())
    def collect(recipe):
        drawn.append(recipe)

    if rank() == 0:
        collect()
    join(torch.device("cpu"), timedelta(minutes=5))
    return gather_json(Layout(rank(), world()), drawn)[0]


def samples_of(recipe):
    samples = token_samples(sum(recipe["shares"]))
    return [
        (x * math.nan if n in recipe["nan"] else x, y * 0 - 100 if n in recipe["ignored"] else y)
        for n, (x, y) in enumerate(samples)
    ]


def batches_by_rank(recipe):
    samples, size = samples_of(recipe), recipe["batch"]
    if recipe["strategy"] == "tensor":
        return [batched(samples, size)]
    if recipe["data"] == "Loader":
        return [batched(samples, size)[each :: world()] for each in range(world())]
    ends = torch.tensor([0, *recipe["shares"]]).cumsum(0).tolist()
    return [batched(samples[ends[each] : ends[each + 1]], size) for each in range(world())]


def two_means(logits, targets):
    return {
        "classes": token_loss(logits, targets),
        "size": F.mse_loss(*(t[targets > 2] for t in (logits, logits.detach() * 0))),
    }


def two_counts(batch):
    return {"classes": (batch[1] >= 0).sum(), "size": (batch[1] > 2).sum()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)


def plain(recipe):
    """Returns the model, each step's loss, and the number of skipped windows."""
    model, shares, size = token_model(), batches_by_rank(recipe), recipe["window"]
    optimizer, losses, windows = sgd(model), [], 0
    for first in [*range(0, max(map(len, shares)), size)] * recipe["epochs"]:
        counted = [batch for share in shares for batch in share[first : first + size] if (batch[1] >= 0).any()]
        windows += 1
        if not counted or any(window == windows - 1 for window, _, _ in recipe["skips"]):
            continue
        inputs, targets = map(torch.cat, zip(*counted, strict=True))
        if inputs.isnan().any():
            continue
        optimizer.zero_grad()
        terms = two_means(model(inputs), targets)
        loss = terms["classes"] + (terms["size"] if recipe["terms"] and (targets > 2).any() else 0)
        loss.backward()
        if "clip" in recipe["handlers"]:
            nn.utils.clip_grad_norm_(model.parameters(), 0.4)
        optimizer.step()
        losses.append(loss.item())
    return model, losses, windows - len(losses)


class Crash(Exception):
    pass


def skipper(window, place):
    class Skips(Handler):
        @on(*PLACES[place])
        def skip(self, engine):
            if engine.state.step + engine.state.skipped_steps == window:
                engine.state.window.skip()

    return Skips()


def attempt(recipe, sink, interruption):
    model, (validating, saving) = token_model(seed=rank()), (Every(steps=n) for n in recipe["every"])
    options = {"loss_fn": two_means, "counts": two_counts} if recipe["terms"] else {"loss_fn": token_loss}
    engine = adopt((StockEngine if recipe["stock"] else Engine)(TrainStep(model, sgd(model), **options)))
    plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
    optional = {
        "clip": h.ClipGradients(0.4),
        "ema": h.EMA(0.5),
        "validate": h.Validate(Loader(token_samples(3), 2), validating),
        "throughput": h.Throughput(),
    }
    attached = [
        h.TensorParallel(plan, 2) if recipe["strategy"] == "tensor" else STRATEGIES[recipe["strategy"]](),
        *(optional[name] for name in recipe["handlers"]),
        *(h.Accumulate(recipe["window"]), h.GuardNonFinite(99), h.Checkpoint("run", saving, 1)),
        h.EventBus(sink, when=Every(steps=1)),
        *(skipper(window, place) for window, asker, place in recipe["skips"] if asker == rank()),
    ]
    engine.attach(*renamed(attached, recipe["names"]))
    if interruption is not None:
        how, place, at, asker = interruption

        def crash():
            raise Crash

        if how == "crash" or asker == rank():  # one rank's crash ends the whole job, which test_jobs tries
            action = crash if how == "crash" else lambda: getattr(engine, how)()
            engine.add_event_handler(BREAKS[place](once=at), action)
    own = batches_by_rank(recipe)[0 if recipe["strategy"] == "tensor" else rank()]
    data = {"lists": own, "streams": Stream(own), "Loader": Loader(samples_of(recipe), recipe["batch"])}
    with contextlib.suppress(Crash):
        engine.run(data[recipe["data"]], max_epochs=recipe["epochs"])
    return engine.state


def check(recipe):
    sink = Recorder()
    for interruption in [*recipe["breaks"], None]:
        state = attempt(recipe, sink, interruption)
    model, losses, skipped = plain(recipe)
    assert (state.step, state.skipped_steps) == (len(losses), skipped)
    assert_same(state.model, model, 1e-11)
    reported = {m.step: m.values["train/loss"] for m in sink.of("training_step") if "train/loss" in m.values}
    assert reported == pytest.approx({} if rank() else dict(enumerate(losses, 1)), abs=1e-11)


@case(2, 3)
def drawn_combinations_equal_one_process():
    warnings.filterwarnings("ignore", ".*(not finite, so the update|in a row were skipped|same batches)")
    failures, drawn = [], draw(int(os.environ.get("COMBINATIONS", {2: 40, 3: 10}[world()])))
    for recipe in drawn:
        Path(f"latest{rank()}.log").write_text(str(recipe))  # in case it hangs
        try:
            check(recipe)
        except AssertionError as error:
            failures.append(f"{recipe}: {error!r}")
        dist.barrier()
        if rank() == 0:
            shutil.rmtree("run")
        dist.barrier()
    assert not failures, f"{len(failures)} of {len(drawn)} failed. The first: {failures[0]}"
