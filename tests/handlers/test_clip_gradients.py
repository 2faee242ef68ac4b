from unittest import mock

import pytest
import torch
from torch import nn

from camshaft import Engine, Events, Handler, Phase, TrainStep, on
from camshaft.handlers import Accumulate, ClipGradients, GuardNonFinite
from tests.support import assert_same, batched, gradients, plain_tokens, token_engine, token_samples, weight_engine


def test_it_equals_torchs_clipping_of_the_whole_window():
    samples = token_samples(12)
    engine, model = token_engine(ClipGradients(0.05), Accumulate(2))
    engine.run(batched(samples, 2))
    assert_same(model, plain_tokens(batched(samples, 4), clip=0.05), 1e-12)


@pytest.mark.parametrize("options", [{"max_norm": 2}, {"max_value": 2}])
def test_the_reported_norm_is_from_before(options):
    engine, model = weight_engine(ClipGradients(**options))
    assert engine.run([gradients(-10)]).metrics["train/grad_norm"] == 10
    assert model.w.item() == pytest.approx(2)


def test_it_takes_the_norm_that_the_guard_has_just_measured():
    samples = token_samples(12)
    engine, model = token_engine(ClipGradients(0.05), GuardNonFinite(), Accumulate(2))
    with mock.patch("torch._foreach_norm", wraps=torch._foreach_norm) as measure:
        state = engine.run(batched(samples, 2))
    assert measure.call_count == state.step == 3
    assert_same(model, plain_tokens(batched(samples, 4), clip=0.05), 1e-12)


def by_hand(window):
    window.gradients()[0].data.mul_(10)  # `data` leaves no trace in the tensor's version
    assert window.gradient_norm() == 10


def after_measuring(window):
    window.gradient_norm()
    by_hand(window)


def through_the_window(window):
    window.gradient_norm(share=True)
    window.scale_gradients(10)


def after_sharing_twice(window):
    assert window.gradient_norm(share=True) == window.gradient_norm(share=True) == 1
    window.scale_gradients(10)


@pytest.mark.parametrize("change", [by_hand, after_measuring, through_the_window, after_sharing_twice])
def test_a_change_between_the_guard_and_the_clipping_is_seen(change):
    class Between(Handler):
        @on(Events.GRADIENTS_READY, phase=Phase.CLIP)
        def change(self, engine):
            change(engine.state.window)

    engine, model = weight_engine(GuardNonFinite(), Between(), ClipGradients(2))
    assert engine.run([gradients(-1)] * 2).metrics["train/grad_norm"] == 10
    assert model.w.item() == pytest.approx(4)


def test_clipping_by_value_hands_on_no_norm():
    class Later(Handler):
        @on(Events.GRADIENTS_READY, phase=Phase.CLIP)
        def measure(self, engine):
            self.norm = engine.state.window.gradient_norm(share=True)

    engine, _ = weight_engine(ClipGradients(max_value=2), later := Later())
    engine.run([gradients(-10)])
    assert later.norm == 2


def test_sparse_gradients():
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), lambda p, y: p.mean() * 10))
    engine.attach(ClipGradients(1.0)).run([(torch.tensor([1, 1]), torch.zeros(2))])
    assert model.weight.flatten().tolist() == pytest.approx([0, -1, 0])


@pytest.mark.parametrize("options", [{}, {"max_norm": 0}, {"max_norm": 1, "max_value": 1}, {"max_value": float("nan")}])
def test_bad_options(options):
    with pytest.raises(ValueError, match="max_"):
        ClipGradients(**options)
