import pytest
import torch
from torch import nn

from camshaft import Engine, Events, Handler, Loss, Phase, TrainStep, on
from camshaft.handlers import Accumulate
from tests.support import (
    Stream,
    assert_same,
    batched,
    gradients,
    plain_tokens,
    plain_training,
    record,
    token_engine,
    token_model,
    token_samples,
    weight_engine,
)


def test_batches_are_weighted_by_their_counts():
    engine, model = weight_engine(Accumulate(2))
    engine.run([gradients(4), gradients(0, 0, 0)])
    assert model.w.item() == pytest.approx(-1)


@pytest.mark.parametrize("wrap", [list, Stream])
def test_a_short_last_window_has_full_weight_and_is_not_carried_over(wrap):
    engine, model = weight_engine(Accumulate(4))
    ends = record(engine, Events.OPTIMIZER_STEPPED, lambda state: state.iteration)
    engine.run(wrap([gradients(1)] * 10), max_epochs=2)
    assert ends == [4, 8, 10, 14, 18, 20]
    assert model.w.item() == -6


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_it_equals_the_unsplit_batch(optimizer):
    samples = token_samples(22)
    engine, model = token_engine(Accumulate(4), optimizer=optimizer)
    engine.run(batched(samples, 2), max_epochs=3)
    assert_same(model, plain_tokens(batched(samples, 8), epochs=3, optimizer=optimizer), 1e-12)


def test_class_weights():
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.1, 2, 3]).double(), label_smoothing=0.1)
    samples = [(x[0], y[0]) for x, y in token_samples(12)]
    model, plain = token_model(), token_model()
    Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), loss_fn)).attach(Accumulate(3)).run(
        batched(samples, 2)
    )
    plain_training(plain, torch.optim.SGD(plain.parameters(), lr=1), batched(samples, 6), loss_fn=loss_fn)
    assert_same(model, plain, 1e-12)


def masked_mean(logits, targets):
    mask = targets >= 0
    return Loss((logits.square().sum(-1) * mask).sum() / mask.sum(), count=mask.sum())


@pytest.mark.parametrize("count_on_device", [False, True])
def test_a_batch_of_ignored_targets_adds_nothing_and_a_window_of_them_is_skipped(count_on_device, monkeypatch):
    if count_on_device:  # keep counts as tensors, as on a GPU
        monkeypatch.setattr("camshaft.losses.reading.on_host", lambda count: count)
    good = batched(token_samples(2), 2)[0]
    ignored = good[0], torch.full_like(good[1], -100)
    model, plain = token_model(), token_model()
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), masked_mean)).attach(Accumulate(2))
    state = engine.run([ignored, good, ignored, ignored, good, ignored])
    plain_training(
        plain, torch.optim.AdamW(plain.parameters()), [good] * 2, loss_fn=lambda *pair: masked_mean(*pair).value
    )
    assert (state.step, state.skipped_steps) == (2, 1)
    assert state.metrics["train/loss"].isfinite()
    assert_same(model, plain, 1e-12)


def test_the_objective_stays_the_size_of_a_mean():
    sizes = []

    class Watch(Handler):
        @on(Events.BACKWARD_STARTED, phase=Phase.FINISH)
        def watch(self, engine):
            engine.state.objective.register_hook(lambda weight: sizes.append(weight.item()))

    engine, model = weight_engine(Accumulate(2), Watch())
    engine.run([gradients(1), gradients(*[1] * 5000), gradients(*[1] * 4000), gradients(*[1] * 4000)])
    assert len(sizes) == 4 and all(0.25 <= size <= 1 for size in sizes)
    assert model.w.item() == pytest.approx(-2, rel=1e-4)
