import warnings
from collections import UserDict
from collections.abc import Mapping, MutableMapping
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from camshaft import Engine, Events, Every, Loss, TrainStep
from camshaft import handlers as h
from camshaft.handlers import Accumulate, ToDevice
from camshaft.losses.counting import guess_count
from tests.support import (
    Recorder,
    Weight,
    assert_same,
    batched,
    gradients,
    mean_loss,
    plain_tokens,
    plain_training,
    record,
    stop_at,
    token_loss,
    token_model,
    token_samples,
    weight_engine,
)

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


def test_adding_to_the_objective_in_place_changes_the_update_and_not_the_reported_loss():
    model = Weight()
    # exp keeps its result for the backward pass, which a change in place would spoil.
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), lambda p, y: mean_loss(p, y).exp()))
    (weight,) = model.parameters()

    @engine.on(Events.BACKWARD_STARTED)
    def penalise():
        engine.state.objective += 10 + 2 * weight.sum()

    state = engine.run([gradients(1)])
    assert state.metrics["train/loss"] == state.output["loss"] == 1
    assert weight.item() == -3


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
        (None, torch.eye(3).long().to_sparse(), 9),
        (None, torch.nested.nested_tensor([torch.tensor([1, -100]), torch.tensor([2])], layout=torch.jagged), 2),
        (None, [{"boxes": torch.zeros(7, 4)}] * 2, 2),
    ],
)
def test_counts(loss_fn, target, count):
    assert guess_count(loss_fn, target, (torch.zeros(5, 2), target)) == count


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
        (lambda p, y: {"loss": F.mse_loss(p, p.detach() + 1, reduction="sum")}, "reduction='sum'"),
        (lambda p, y: Loss(p.mean(), count=-1), "count must be"),
        (nn.MSELoss, "an instance"),
    ],
)
def test_bad_losses(loss_fn, message):
    with pytest.raises((ValueError, TypeError), match=message):
        engine_with(loss_fn)[0].run(DATA)


@pytest.mark.parametrize("option", ["forward", "counts"])
def test_an_option_that_is_no_function_is_refused_by_name(option):
    with pytest.raises(TypeError, match=f"{option} must be a function"):
        engine_with(token_loss, **{option: {"box": 1}})


def test_an_optimizer_over_another_model():
    with pytest.raises(ValueError, match="4 of the optimizer's 4 parameters"):
        TrainStep(token_model(), torch.optim.SGD(token_model().parameters(), lr=1), token_loss)


@pytest.mark.parametrize("batch", [{"x": 1, "y": 2}, torch.zeros(2, 4), (1, 2, 3)])
def test_a_batch_that_is_no_pair(batch):
    with pytest.raises(TypeError, match="Pass forward="):
        engine_with(token_loss)[0].run([batch])


class Entries(Mapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Changeable(Entries, MutableMapping):
    def __setitem__(self, key, value):
        self.entries[key] = value

    __delitem__ = None


class Nested(Changeable):
    def __init__(self, **entries):
        self.store = SimpleNamespace(entries=entries)

    entries = property(lambda self: self.store.entries)


@pytest.mark.parametrize("kind", [Entries, Changeable, Nested, UserDict])
def test_a_mapping_class_of_the_users_is_never_changed_in_place(kind):
    batches = [kind(x=x.float(), y=y) for x, y in DATA]
    engine, model = engine_with(
        lambda p, y: token_loss(p["logits"], y), forward=lambda m, b: (kind(logits=m(b["x"])), b["y"])
    )
    output = engine.attach(ToDevice("cpu", torch.float64)).run(batches).output["y_pred"]
    assert_same(model, plain_tokens([(x.float().double(), y) for x, y in DATA]))
    assert type(output) is kind and not output["logits"].requires_grad and batches[0]["x"].dtype == torch.float32


def test_an_optimizers_own_zero_grad_is_called_before_each_window():
    class Counting(torch.optim.SGD):
        calls = 0

        def zero_grad(self):
            self.calls += 1

    model = token_model()
    optimizer = Counting(model.parameters(), lr=0.1)
    Engine(TrainStep(model, optimizer, token_loss)).attach(Accumulate(2)).run(batched(token_samples(6), 1))
    assert optimizer.calls == 3
    assert_same(model, plain_tokens(batched(token_samples(6), 2)), 1e-12)


def test_a_trained_block_in_eval_mode_is_warned_of_and_a_frozen_one_or_a_single_layer_is_not():
    model = nn.Sequential(token_model(), nn.Dropout())
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), token_loss))
    model[0].eval()
    with pytest.warns(UserWarning, match=r"model's 0 is in eval mode.*model\.train\(\)"):
        engine.run(DATA)
    model.train().insert(0, nn.Sequential(nn.Linear(4, 4).double().requires_grad_(False)).eval())[1][0].eval()
    with warnings.catch_warnings(action="error"):
        engine.run(DATA)


def test_a_long_run_of_skips_is_warned_of_with_its_reason():
    engine, _ = engine_with(token_loss)
    engine.add_event_handler(Events.STEP_STARTED(once=2), lambda: engine.state.window.skip("step 2 is bad"))
    with pytest.warns(UserWarning, match="in a row were skipped, the last because step 2 is bad") as caught:
        engine.run(DATA, max_epochs=20)
    assert [str(each.message)[:2] for each in caught] == ["16", "32"]


@pytest.mark.parametrize("clip", [{"max_norm": 0.1}, {"max_value": 0.01}])
def test_sparse_gradients_go_through_every_handler_as_dense_ones_do(clip):
    def run(sparse, folder, stop=99):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 3, sparse=sparse), nn.Linear(3, 5))
        data = [(torch.randint(3, (2, 6)), y) for _, y in batched(token_samples(12), 2)]
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), 0.5, 0.9), token_loss))
        engine.attach(h.ClipGradients(**clip), Accumulate(2), h.MixedPrecision("fp16"), h.GuardNonFinite(), h.EMA())
        stop_at(engine.attach(h.EventBus(when=Every(steps=1)), h.Checkpoint(folder), h.Validate(data)), stop)
        engine.run(data)
        return model

    run(True, "sparse", 1)
    assert_same(run(True, "sparse"), run(False, "dense"), 1e-6)


@pytest.mark.parametrize("how", ["Loss", "dict", "report", "step function"])
def test_a_weight_that_is_reported_keeps_the_value_that_it_had_then(how):
    model, sink = Weight(), Recorder()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def loss_fn(prediction, target):
        if how == "report":
            engine.state.window.report("w", model.w)
            return prediction.mean()
        return Loss(prediction.mean(), w=model.w) if how == "Loss" else {"loss": prediction.mean(), "w": model.w[0]}

    def count_down(engine, batch):
        return {"w": model.w.data.fill_(1 - engine.state.iteration)[0]}

    engine = Engine(count_down if how == "step function" else TrainStep(model, optimizer, loss_fn))
    engine.attach(h.EventBus(sink, when=Every(steps=4))).run([gradients(1)] * 4)
    assert sink.series("train/w") == {4: (0 - 1 - 2 - 3) / 4}


@pytest.mark.parametrize("reason", ["", None, KeyError("row 7")])
def test_a_skip_and_a_stop_hold_whatever_their_reason(reason):
    engine, model = weight_engine()
    engine.add_event_handler(Events.STEP_STARTED, lambda: engine.state.window.skip(reason))
    engine.add_event_handler(Events.STEP_SKIPPED, lambda: engine.request_stop(reason=reason))
    state = engine.run([gradients(1)] * 3)
    assert (state.iteration, model.w.item()) == (1, 0)
    assert isinstance(state.stop_reason, str) and isinstance(state.window.skipped, str)  # ranks exchange them as JSON


def test_a_groups_rate_is_still_reported_once_it_equals_the_first_groups():
    model = nn.Sequential(Weight(), Weight())
    groups = [{"params": part.parameters(), "lr": rate} for part, rate in zip(model, (1.0, 2.0), strict=True)]
    engine = Engine(TrainStep(model, torch.optim.SGD(groups), mean_loss)).attach(h.WarmupCosine(1))
    rates = record(engine, Events.OPTIMIZER_STEPPED, lambda state: state.metrics["train/lr_1"])
    engine.run([gradients(1)] * 3)
    assert rates == pytest.approx([2, 1, 0])
