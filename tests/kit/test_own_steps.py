"""Steps that users write on the public `Step`."""

import math

import pytest
import torch
from ignite.engine import Engine as StockEngine

from camshaft import Engine, Events, Every, Step
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, EventBus, MixedPrecision, Validate
from tests.support import (
    Recorder,
    Stream,
    Weight,
    assert_same,
    batched,
    from_the_docs,
    gradients,
    mean_loss,
    plain_sam,
    stop_at,
    token_loss,
    token_model,
    token_samples,
)


def sam_engine(model, kind=Engine):
    return kind(from_the_docs("SAM")(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss))


@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize("window", [1, 3])
def test_sam_equals_a_plain_loop_across_a_resume(kind, wrap, window):
    samples, sink = token_samples(14), Recorder()
    for stop in (2, 99):
        engine = sam_engine(model := token_model(), kind)
        for handler in (Accumulate(window), ClipGradients(0.3), Checkpoint("run"), EventBus(sink, when=Every(steps=1))):
            handler.attach(engine)
        stop_at(engine, stop)
        engine.run(wrap(batched(samples, 2)))
    plain, losses = plain_sam(token_model(), batched(samples, 2 * window), clip=0.3)
    assert_same(model, plain, 1e-11)
    assert list(sink.series("train/loss").values()) == pytest.approx(losses, abs=1e-11)


def test_sam_under_fp16_skips_an_overflow_once_and_counts_steps_for_the_scale():
    samples, model = token_samples(16, torch.float32), token_model(torch.float32)
    samples[4][0][0, 0] = math.nan
    precision = MixedPrecision("fp16", growth_interval=3)
    state = sam_engine(model).attach(Accumulate(2), precision).run(batched(samples, 2))
    assert (state.step, state.skipped_steps, precision.scale) == (3, 1, 64)
    clean = [batch for index, batch in enumerate(batched(samples, 4)) if index != 1]
    assert_same(model, plain_sam(token_model(torch.float32), clean)[0], 2e-4)


class Averaging(Step):
    """It overrides all three methods, and has state: its update is the mean of all gradients so far."""

    def __init__(self, model):
        super().__init__(model, torch.optim.SGD(model.parameters(), lr=1), mean_loss)
        self.seen = []

    def train_batch(self, passes, batch):
        for part in batch[0].split(1):
            passes.backward(lambda x=part: passes.score((x, x), self.forward, self.loss_fn), passes=len(batch[0]))

    def evaluate_batch(self, passes, batch, forward, loss_fn):
        for label, sign in (("plain", 1), ("mirrored", -3)):
            yield label, passes.score((sign * batch[0], batch[1]), self.forward, self.loss_fn)

    def apply_update(self, passes):
        self.seen.append(self.model.w.grad.item())
        self.model.w.data -= sum(self.seen) / len(self.seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize(("leave_out", "weight"), [((), -(2 + 4 + 6)), (["step"], -(2 + 6 + 8))])
def test_a_step_with_its_own_passes_evaluation_update_and_state(leave_out, weight):
    for stop in (1, 99):
        engine = Engine(Averaging(model := Weight()))
        stop_at(engine.attach(Checkpoint("run", leave_out=leave_out), Validate([gradients(1)])), stop)
        metrics = engine.run([gradients(1, 3), gradients(6), gradients(9, 10, 11)]).metrics
    assert model.w.item() == pytest.approx(weight)
    found = [metrics[f"valid/{name}"] for name in ("plain/loss", "mirrored/loss", "loss")]
    assert found == pytest.approx([weight, -3 * weight, -weight])


def one_pass(step, passes, batch, of=1):
    passes.backward(lambda: passes.score(batch, step.forward, step.loss_fn), passes=of)


@pytest.mark.parametrize(
    ("train_batch", "message"),
    [
        (Step.train_batch, "must define train_batch"),
        (lambda *args: None, "once for each batch"),
        (lambda *args: (one_pass(*args), one_pass(*args)), "passes=n"),
        (lambda *args: one_pass(*args, of=2), "passes=n"),
        (lambda step, passes, batch: passes.repeat_window(step.train_batch), "holds_batches = True"),
        (lambda step, passes, batch: passes.complete_gradients(), r"window\.closes"),
    ],
)
def test_a_step_that_breaks_the_contract_is_told_so(train_batch, message):
    model = Weight()
    step = type("Faulty", (Step,), {"train_batch": train_batch})(model, torch.optim.SGD(model.parameters()), mean_loss)
    with pytest.raises(RuntimeError, match=message):
        Engine(step).attach(Accumulate(2)).run([gradients(1)] * 2)


def test_a_batch_that_a_listener_changes_in_place_is_repeated_as_it_was_read():
    engine, samples = sam_engine(model := token_model()).attach(Accumulate(2)), token_samples(8)
    engine.add_event_handler(Events.FORWARD_STARTED, lambda: engine.state.batch[0].mul_(2))
    engine.run(batched(samples, 2))
    assert_same(model, plain_sam(token_model(), [(2 * x, y) for x, y in batched(samples, 4)])[0], 1e-11)
