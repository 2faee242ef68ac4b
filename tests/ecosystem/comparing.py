"""The checks that every member goes through, in one process or on ranks."""

import pytest
import torch

from camshaft import Engine, Every, TrainStep
from camshaft.handlers import Checkpoint, Validate, ValidationSet
from tests.support import assert_same, stop_at, weights

EPOCHS = 2


def plain(found):
    """Train on batches of four, and return the loss of all samples as one batch."""
    optimizer = found.new_optimizer()
    getattr(optimizer, "train", tuple)()
    for first in [0, 4, 8] * EPOCHS:
        optimizer.zero_grad()
        found.plain_loss(found.model, found.collate(found.samples[first : first + 4])).backward()
        optimizer.step()
    trained = weights(found.model)
    found.model.eval()
    getattr(optimizer, "eval", tuple)()
    with torch.no_grad():
        return trained, found.plain_loss(found.model, found.collate(found.samples)).item()


def train(found, handlers, place=(0, 1), stop=None):
    engine = Engine(TrainStep(found.model, found.new_optimizer(), **found.step))
    held_out = ValidationSet(found.data(*place), forward=found.validation_forward)
    engine.attach(*handlers, Validate(held_out, Every(steps=2)))
    if stop:
        stop_at(engine, stop)
    return engine.run(found.data(*place), max_epochs=EPOCHS)


def assert_equals_the_plain_loop(build, handlers, place=(0, 1)):
    """`handlers(member)` must make updates of four samples from batches of two."""
    found, (expected, loss) = build(), plain(build())
    first = weights(found.model)
    state = train(found, handlers(found), place)
    assert max((expected[key] - first[key]).abs().max() for key in first) > 500 * found.tolerance
    assert_same(found.model, expected, found.tolerance)
    assert state.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)
    return state


def assert_resumes(build, handlers, whole, place=(0, 1)):
    for stop in (1, None):
        found = build()
        state = train(found, [*handlers(found), Checkpoint("run")], place, stop)
        assert state.finished == (stop is None)
    assert state.resumed
    assert_same(state.model, whole.model)
    assert state.metrics["valid/loss"] == whole.metrics["valid/loss"]
