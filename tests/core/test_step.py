from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from camshaft import Engine, Events, Loss, TrainStep
from camshaft.handlers import Accumulate
from camshaft.losses.counting import count_targets
from tests.support import assert_same, batched, plain_tokens, plain_training, token_loss, token_model, token_samples

DATA = batched(token_samples(6), 3)


def engine_with(loss_fn, **options):
    model = token_model()
    return Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), loss_fn, **options)), model


def test_output_terms_and_dict_batches():
    def loss_fn(logits, targets):
        return Loss(token_loss(logits, targets), size=logits.abs().mean())

    engine, model = engine_with(loss_fn, forward=lambda model, batch: (model(batch["x"]), batch["y"]))
    state = engine.run([{"x": x, "y": y} for x, y in DATA])
    assert_same(model, plain_tokens(DATA))
    assert set(state.output) == {"y_pred", "y", "loss", "criterion_kwargs"}
    assert not state.output["y_pred"].requires_grad and not state.output["loss"].requires_grad
    assert state.metrics["train/size"] == state.output["y_pred"].abs().mean()


def test_several_optimizers():
    model = token_model()
    optimizers = [torch.optim.SGD(model[index].parameters(), lr=0.1) for index in (0, 3)]
    Engine(TrainStep(model, optimizers, token_loss)).run(DATA)
    assert_same(model, plain_tokens(DATA))


def test_handlers_may_replace_the_batch_the_prediction_and_the_objective():
    engine, model = engine_with(token_loss)
    engine.attach(Accumulate(3))
    state = engine.state
    engine.add_event_handler(
        Events.FORWARD_STARTED, lambda: setattr(state, "batch", (state.batch[0] * 2, state.batch[1]))
    )
    engine.add_event_handler(Events.FORWARD_COMPLETED, lambda: setattr(state, "prediction", state.prediction / 3))
    engine.add_event_handler(
        Events.BACKWARD_STARTED, lambda: setattr(state, "objective", state.objective + model[0].weight.square().sum())
    )
    engine.run(batched(token_samples(6), 1))
    plain = token_model()
    plain_training(
        plain,
        torch.optim.SGD(plain.parameters(), lr=0.1),
        [(x * 2, y) for x, y in DATA],
        loss_fn=lambda p, y: token_loss(p / 3, y) + plain[0].weight.square().sum(),
    )
    assert_same(model, plain, 1e-12)


def test_modes_are_left_alone_and_a_model_in_eval_mode_is_warned_of():
    engine, model = engine_with(token_loss)
    model.eval()
    with pytest.warns(UserWarning, match="eval mode"):
        engine.run(DATA)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("loss_fn", "target", "count"),
    [
        (None, torch.tensor([[1, -100], [0, 2]]), 3),
        (None, torch.tensor([-100.0, 1.0]), 2),
        (nn.CrossEntropyLoss(ignore_index=0), torch.tensor([0, 1, 2]), 2),
        (nn.NLLLoss(torch.tensor([0.5, 2.0])), torch.tensor([0, 1, 1, -100]), 4.5),
        (nn.CrossEntropyLoss(), torch.full((3, 4), 0.25), 3),
        (None, {"boxes": torch.zeros(7, 4)}, 7),
        (None, None, 5),
    ],
)
def test_counts(loss_fn, target, count):
    assert count_targets(loss_fn, target, (torch.zeros(5, 2), target)) == count


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda p, y: p.mean(0), r"scalar tensor, but it is a tensor of shape \(6, 5\)"),
        (lambda p, y: 1.0, "it is a float"),
        (lambda p, y: p.mean().detach(), "no gradient"),
        (nn.CrossEntropyLoss(reduction="sum"), "reduction='sum'"),
        (partial(F.cross_entropy, reduction="sum"), "reduction='sum'"),
        (lambda p, y: F.cross_entropy(p.flatten(0, 1), y.flatten(), reduction="sum"), "reduction='sum'"),
        (lambda p, y: F.mse_loss(p, p.detach() + 1, reduction="sum"), "reduction='sum'"),
        (lambda p, y: Loss(p.mean(), count=-1), "count must be"),
        (nn.MSELoss, "an instance"),
    ],
)
def test_bad_losses(loss_fn, message):
    with pytest.raises((ValueError, TypeError), match=message):
        engine_with(loss_fn)[0].run(DATA)


@pytest.mark.parametrize(("wrap", "smoothing"), [(lambda loss: loss, 0), (Loss, 0), (lambda loss: 2 * loss, 0.1)])
def test_an_ignore_index_hidden_in_a_lambda_is_warned_of(wrap, smoothing):
    options = {"ignore_index": 0, "label_smoothing": smoothing}
    engine, _ = engine_with(lambda p, y: wrap(F.cross_entropy(p.flatten(0, 1), y.flatten().clamp(0), **options)))
    with pytest.warns(UserWarning, match="ignore_index"):
        engine.run(DATA)


def test_an_optimizer_over_another_model():
    with pytest.raises(ValueError, match="4 of the optimizer's 4 parameters"):
        TrainStep(token_model(), torch.optim.SGD(token_model().parameters(), lr=1), token_loss)


@pytest.mark.parametrize("batch", [{"x": 1, "y": 2}, torch.zeros(2, 4), (1, 2, 3)])
def test_a_batch_that_is_no_pair(batch):
    with pytest.raises(TypeError, match="Pass forward="):
        engine_with(token_loss)[0].run([batch])
