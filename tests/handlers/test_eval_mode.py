"""Modules that change their weights in `eval()`, and validations that take gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from camshaft import Engine, Events, Every, TrainStep, load_model
from camshaft.handlers import EMA, Checkpoint, Validate
from tests.support import assert_same, plain_training


class Merging(nn.Linear):
    """A low-rank adapter that is added to the weight in eval mode."""

    merged = False

    def __init__(self, in_place):
        torch.manual_seed(1)
        super().__init__(3, 3)
        self.weight.requires_grad_(False)
        self.a, self.b, self.in_place = nn.Parameter(torch.randn(3, 1)), nn.Parameter(torch.randn(1, 3)), in_place

    def train(self, mode=True):
        change = (self.merged - (not mode)) * -(self.a @ self.b).detach()
        self.merged = not mode
        if self.in_place:
            self.weight.data += change
        else:
            self.weight.data = self.weight.data + change
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.merged else self.weight + self.a @ self.b, self.bias)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("averaged", [False, True])
def test_an_adapter_that_merges_is_validated_as_it_is_saved_and_trains_as_if_it_were_not(in_place, averaged):
    data = list(zip(torch.randn(6, 4, 3), torch.randn(6, 4, 3), strict=True))
    model, plain, loaded = (Merging(in_place) for _ in range(3))
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), F.mse_loss))
    engine.attach(Validate(data[:1], Every(steps=1)), Checkpoint("run"), *[EMA(0.5)] * averaged)
    score = engine.run(data).metrics["valid/loss"]
    assert_same(model, plain_training(plain, torch.optim.SGD(plain.parameters(), lr=0.1), data, loss_fn=F.mse_loss))
    with pytest.warns(UserWarning, match=r"model.train\(\) before load_model"):
        load_model(loaded.eval(), "run")
    load_model(loaded.train(), "run")
    assert F.mse_loss(loaded.eval()(data[0][0]), data[0][1]).item() == score


@pytest.mark.filterwarnings("ignore:The whole model is in eval mode")
def test_an_adapter_that_is_saved_merged_is_warned_of_and_resumes_exactly():
    data = [(torch.randn(4, 3), torch.randn(4, 3))]

    def run(folder, epochs, *switches):
        model = Merging(in_place=True)
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), F.mse_loss))
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: model.train())
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: [model.train(mode) for mode in switches])
        engine.attach(Checkpoint(folder)).run(data, max_epochs=epochs)
        return model

    with pytest.warns(UserWarning, match=r"model.train\(\) after your own evaluations"):
        run("cut", 1, False)
        assert_same(run("cut", 2, False), run("straight", 2, False))
    expected = run("remedied", 2, False, True)
    load_model(loaded := Merging(in_place=True), "remedied")
    assert torch.equal(loaded.eval()(data[0][0]), expected.eval()(data[0][0]))


def slope(model, batch):
    x = batch[0].detach().requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0], batch[1]


def test_a_validation_that_takes_gradients_is_told_how():
    def run(forward):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, 3)
        data = [(torch.ones(1, 1), torch.zeros(1, 1))]
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), F.l1_loss, forward=forward))
        return engine.attach(Validate(data)).run(data).metrics["valid/loss"]

    with pytest.raises(RuntimeError, match=r"@torch\.enable_grad\(\)"):
        run(slope)
    assert run(torch.enable_grad()(slope)) == 2 * 3**2
