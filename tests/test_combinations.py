"""The first three promises, on drawn combinations. For a long run: --hypothesis-profile=long."""

import contextlib
import math
import tempfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Engine as StockEngine
from torch import nn
from torch.utils.data import DataLoader

from camshaft import Engine, Events, Every, Loader, adopt, handlers
from tests.support import (
    Augmented,
    Recorder,
    Stream,
    assert_same,
    batched,
    copy_of_the_handlers,
    renamed,
    token_engine,
    token_loss,
    token_model,
    token_samples,
)

OPTIONAL = ["clip", "ema", "guard", "validate", "throughput", "to_device", "sync", "early_stopping", "graceful"]
schedules = st.builds(Every, st.integers(1, 4), after_steps=st.integers(0, 3)) | st.builds(
    Every, epochs=st.integers(1, 2)
)
recipes = st.fixed_dictionaries(
    {
        "samples": st.integers(1, 14),
        "ignored": st.sets(st.integers(1, 13), max_size=5),
        "batch": st.integers(1, 4),
        "window": st.integers(1, 3),
        "epochs": st.integers(1, 3),
        "data": st.sampled_from(["list", "stream", "DataLoader", "Loader"]),
        "engine": st.sampled_from([Engine, StockEngine]),
        "rate": st.sampled_from(["constant", "cosine", "step", "epoch"]),
        "handlers": st.sets(st.sampled_from(OPTIONAL)),
        "schedules": st.tuples(schedules, schedules, schedules),
    }
)
interruptions = st.lists(
    st.tuples(
        st.sampled_from(["request_stop", "terminate", "crash"]),
        st.sampled_from(
            [Events.FORWARD_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED]
        ),
        st.integers(1, 6),
    ),
    max_size=3,
)


def samples_of(recipe, dtype):
    samples = token_samples(recipe["samples"], dtype)
    return [(x, torch.full_like(y, -100) if index in recipe["ignored"] else y) for index, (x, y) in enumerate(samples)]


def data_of(recipe, noisy):
    samples, kind = samples_of(recipe, torch.float32 if noisy else torch.float64), recipe["data"]
    if kind == "list":
        return batched(samples, recipe["batch"])
    loader = (Loader if kind == "Loader" else DataLoader)(
        Augmented(samples) if noisy else samples, recipe["batch"], shuffle=noisy
    )
    return Stream(loader) if kind == "stream" else loader


class Crash(Exception):
    pass


def train(recipe, shuffle, interruptions, *, noisy, h=handlers, names=None):
    """Runs to the end through the interruptions, building everything anew after each."""
    reports, (validating, saving, reporting) = {}, recipe["schedules"]
    with tempfile.TemporaryDirectory() as folder:
        for how, event, at in [*interruptions, (None, None, None)]:
            options = {"dtype": torch.float32, "dropout": 0.2} if noisy else {}
            engine, model = token_engine(
                kind=recipe["engine"], optimizer=lambda p, lr: torch.optim.SGD(p, lr, 0.9), **options
            )
            optimizer, sink, chosen = adopt(engine).state.optimizers[0], Recorder(), recipe["handlers"]
            available = {
                "clip": h.ClipGradients(0.4),
                "ema": h.EMA(0.8),
                "guard": h.GuardNonFinite(),
                "validate": h.Validate(DataLoader(Augmented(token_samples(3, model[0].weight.dtype)), 2), validating),
                "throughput": h.Throughput(),
                "to_device": h.ToDevice("cpu"),
                "sync": h.GradientSync(),
                "graceful": h.GracefulStop(),
            }
            attached = [handler for name, handler in available.items() if name in chosen]
            attached += [
                h.Accumulate(recipe["window"]),
                h.Seed(1),
                h.Checkpoint(folder, saving, 1),
                h.EventBus(sink, when=reporting),
            ]
            if noisy:
                attached.append(h.MixedPrecision("fp16", 2**16, growth_interval=2))
                attached += [h.EarlyStopping("valid/loss", 2)] * ({"validate", "early_stopping"} <= chosen)
            if recipe["rate"] == "cosine":
                attached.append(h.WarmupCosine(1, 50 if recipe["data"] == "stream" else None, 0.01))
            elif recipe["rate"] != "constant":
                attached.append(h.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), per=recipe["rate"]))
            shuffle(attached)
            engine.attach(*(attached if names is None else renamed(attached, names)))
            if how is not None:
                engine.add_event_handler(
                    event(once=at), crash if how == "crash" else lambda engine, how=how: getattr(engine, how)()
                )
            with contextlib.suppress(Crash):
                engine.run(data_of(recipe, noisy), max_epochs=recipe["epochs"])
            for message in sink.of("training_step") + sink.of("validation"):
                reports[message.topic, message.step] = {k: v for k, v in message.values.items() if "second" not in k}
    return model, reports


def crash():
    raise Crash


def plain(recipe):
    model, step = token_model(), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    windows = batched(samples_of(recipe, torch.float64), recipe["batch"] * recipe["window"])
    total = 50 if recipe["data"] == "stream" else len(windows) * recipe["epochs"]
    for epoch in range(recipe["epochs"]):
        for inputs, targets in [window for window in windows if (window[1] != -100).any()]:
            cosine = 0.01 + 0.045 * (1 + math.cos(math.pi * step / max(total - 1, 1)))
            rates = {"constant": 0.1, "cosine": cosine, "step": 0.1 * 0.8**step, "epoch": 0.1 * 0.8**epoch}
            optimizer.param_groups[0]["lr"], step = rates[recipe["rate"]], step + 1
            optimizer.zero_grad()
            token_loss(model(inputs), targets).backward()
            if "clip" in recipe["handlers"]:
                nn.utils.clip_grad_norm_(model.parameters(), 0.4)
            optimizer.step()
    return model


@pytest.fixture(scope="module", params=["built_in", "copied"])
def package(request, tmp_path_factory):
    """A copy under another name is to the engine what a user's own handlers are."""
    return handlers if request.param == "built_in" else copy_of_the_handlers(tmp_path_factory.mktemp("copy"))


@given(recipes, st.randoms(use_true_random=False), interruptions)
def test_any_split_order_and_interruption_equals_plain_torch(package, recipe, random, interruptions):
    assert_same(train(recipe, random.shuffle, interruptions, noisy=False, h=package)[0], plain(recipe), 1e-12)


@given(recipes, st.randoms(use_true_random=False), interruptions, st.integers(0, 999))
def test_with_noise_and_fp16_order_names_and_interruption_change_no_bit(package, recipe, random, interruptions, names):
    expected, reports = train(recipe, lambda attached: None, [], noisy=True)
    model, found = train(recipe, random.shuffle, interruptions, noisy=True, h=package, names=names)
    assert_same(model, expected)
    assert found == reports
