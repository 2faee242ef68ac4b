"""A mean's count is taken from the reduction that ran. The reference is plain torch on the joint batch."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from camshaft import Engine, Every, Loss, TrainStep
from camshaft.handlers import Accumulate, Compile, EventBus, Validate, ValidationSet
from tests.support import Recorder, assert_same, batched, plain_training, token_loss, token_model, token_samples

SAMPLES = token_samples(11)
WEIGHTS = torch.tensor([0.1, 1, 2, 3, 9.0]).double()


def classes(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def soft(targets):
    return F.one_hot(targets.clamp(0), 5).double() * 0.5 + 0.1


def masked(logits, targets, divide):
    known = targets >= 0
    return divide((logits.square().sum(-1) * known).sum(), known.sum())


def each_sample(logits, targets):
    return [F.cross_entropy(*pair) for pair in zip(logits, targets, strict=True)]


def in_place(logits, targets):
    loss = 0
    loss += classes(logits, targets)
    loss += 0.1 * logits[targets >= 0].square().mean()
    loss /= 3
    return loss


EXACT = {
    "shifted": lambda p, y: classes(p[:, :-1], y[:, 1:].clamp(min=-100)),
    "shifted by padding": lambda p, y: classes(p, F.pad(y, (0, 1), value=2)[:, 1:]),
    "ignore_index": lambda p, y: classes(p, y.clamp(0), ignore_index=0),
    "class weights": lambda p, y: classes(p, y, weight=WEIGHTS),
    "smoothing": lambda p, y: 2 * classes(p, y.clamp(0), ignore_index=0, label_smoothing=0.1),
    "smoothing and weights": lambda p, y: classes(p, y, weight=WEIGHTS, label_smoothing=0.2),
    "classes second": lambda p, y: F.cross_entropy(p.transpose(1, 2), y.clamp(0), ignore_index=1),
    "soft labels": lambda p, y: F.cross_entropy(p[y >= 0], soft(y)[y >= 0]),
    "keywords": lambda p, y: F.nll_loss(input=p.log_softmax(-1).flatten(0, 1), target=y.flatten()),
    "sum over a count": lambda p, y: classes(p, y, reduction="sum") / (y >= 0).sum(),
    "sum over a number": lambda p, y: masked(p, y, lambda total, count: total / count.item()),
    "sum over two numbers": lambda p, y: p.abs().sum() / 5 / len(p),
    "selected": lambda p, y: F.mse_loss(p[y > 1], soft(y)[y > 1]),
    "selected l1": lambda p, y: F.l1_loss(p[y > 0], soft(y)[y > 0]),
    "huber": lambda p, y: F.huber_loss(p[y >= 0], soft(y)[y >= 0]),
    "logistic": lambda p, y: F.binary_cross_entropy_with_logits(p[y >= 0], soft(y)[y >= 0]),
    "margin": lambda p, y: F.multi_margin_loss(p[y >= 0], y[y >= 0]),
    "batchmean": lambda p, y: F.kl_div(p[y >= 0].log_softmax(-1), soft(y)[y >= 0], reduction="batchmean"),
    "nanmean": lambda p, y: p.masked_fill((y < 0)[..., None], torch.nan).nanmean(),
    "unreduced": lambda p, y: classes(p, y, reduction="none").mean(),
    "one minus": lambda p, y: 1 - F.cosine_similarity(p, soft(y), -1).mean(),
    "stack of samples": lambda p, y: torch.stack(each_sample(p, y)).mean(),
    "sum of samples": lambda p, y: sum(each_sample(p, y)) / len(p),
    "rows first": lambda p, y: p.square().mean(0).sum(),
    "rows first, then weights": lambda p, y: (p.square().mean((0, 1)) * WEIGHTS).mean(),
    "in proportion": lambda p, y: p.abs().mean() + 0.5 * p[:, 0].square().mean() - p.sum(-1).mean(),
    "two halves": lambda p, y: (classes(p, y) + classes(-p, y)) / 2,
    "in place": in_place,
    "a mean of a scalar": lambda p, y: classes(p, y).mean(),
    "joined scalars": lambda p, y: torch.cat([classes(p * n, y)[None] for n in range(1, 6)]).mean(),
    "weighted scalars": lambda p, y: (torch.stack([classes(p * n, y) for n in range(1, 6)]) * WEIGHTS).mean(),
    "a mask of floats": lambda p, y: (p.square().sum(-1) * (mask := (y >= 0).double())).sum() / mask.sum(),
    "weighted l1": lambda p, y: F.l1_loss(p, soft(y), weight=(y >= 0)[..., None].expand_as(p).double()),
    "chunks": lambda p, y: (
        sum(classes(a[None], b[None], reduction="sum") for a, b in zip(p, y, strict=True)) / (y >= 0).sum()
    ),
    "a term for DDP's sake": lambda p, y: 0 * p.sum() + classes(p, y),
    "Loss with no count": lambda p, y: Loss(classes(p, y.clamp(0), ignore_index=0), size=p.mean()),
    "dict in proportion": lambda p, y: {"classes": classes(p, y), "size": p[y >= 0].square().mean()},
    "dict with its total": lambda p, y: {"loss": classes(p, y), "size": p.mean()},
}


def as_number(result):
    if isinstance(result, dict):
        return result["loss"] if "loss" in result else sum(result.values())
    return result.value if isinstance(result, Loss) else result


def assert_exact(model, plain, loss_fn, plain_loss, *handlers, **options):
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), loss_fn, **options))
    with warnings.catch_warnings(action="error", category=UserWarning):
        state = engine.attach(Accumulate(2), Validate(batched(SAMPLES, 4)), *handlers).run(batched(SAMPLES, 3))
    plain_training(plain, torch.optim.SGD(plain.parameters(), lr=0.1), batched(SAMPLES, 6), loss_fn=plain_loss)
    assert_same(model, plain, 1e-12)
    ((inputs, targets),) = batched(SAMPLES, 11)
    assert state.metrics["valid/loss"] == pytest.approx(plain_loss(plain(inputs), targets).item(), abs=1e-12)


@pytest.mark.parametrize("name", EXACT)
def test_it_is_exact_in_training_and_validation_with_no_warning(name):
    assert_exact(token_model(), token_model(), EXACT[name], lambda p, y: as_number(EXACT[name](p, y)))


@pytest.mark.parametrize("name", ["shifted by padding", "smoothing", "sum over a count", "in place", "selected"])
def test_also_where_the_loss_is_computed_in_the_forward_pass(name):
    forward = lambda model, batch: ({"loss": EXACT[name](model(batch[0]), batch[1])}, batch[1])  # noqa: E731
    assert_exact(token_model(), token_model(), lambda output, _: output["loss"], EXACT[name], forward=forward)


@pytest.mark.parametrize("penalty", [lambda w: w.square().sum(), lambda w: w.abs().mean(), torch.linalg.vector_norm])
def test_a_penalty_on_the_weights_needs_no_count(penalty):
    def loss_of(model):
        return lambda p, y: 0.1 * penalty(model[0].weight) + classes(p, y) * torch.exp(-model[0].bias[0])

    model, plain = token_model(), token_model()
    assert_exact(model, plain, loss_of(model), loss_of(plain))


@pytest.mark.parametrize("divide", [lambda total, n: total / n.clamp(min=1), lambda total, n: total / (n + 1e-30)])
def test_a_divisor_that_is_kept_from_zero_still_counts_no_target(divide):
    model, (inputs, targets) = token_model(), batched(SAMPLES, 2)[0]
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), lambda p, y: masked(p, y, divide)))
    assert engine.run([(inputs, targets * 0 - 100), (inputs, targets)]).skipped_steps == 1


def test_a_count_is_not_rounded_to_16_bits():
    model = nn.Linear(1, 2).bfloat16()
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), lambda p, y: F.cross_entropy(p, y)))
    assert engine.run([(torch.ones(257, 1).bfloat16(), torch.zeros(257).long())]).window.count == 257


class Hidden(torch.autograd.Function):
    forward = staticmethod(lambda ctx, value: value.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


def known(y):
    return (y >= 0).double()


UNKNOWN = {
    "over a mask's mean": (lambda p, y: (p[..., 0] * known(y)).mean() / known(y).mean(), "cannot tell"),
    "a normalized mask": (lambda p, y: (p[..., 0] * (known(y) / known(y).mean())).mean(), "cannot tell"),
    "a ratio for each class": (lambda p, y: (p.sigmoid().sum((0, 1)) / soft(y).sum((0, 1))).mean(), "cannot tell"),
    "a guard": (lambda p, y: classes(p, y) if len(y) == 3 else p.mean() * 0, "cannot tell"),
    "a root": (lambda p, y: p.square().mean().sqrt(), "cannot tell"),
    "a ratio": (lambda p, y: p.sigmoid().sum() / p.abs().sum(), "cannot tell"),
    "a sum": (lambda p, y: classes(p, y) + p.square().sum(), "cannot tell"),
    "two counts": (lambda p, y: classes(p, y) + p.square().mean(), "not in proportion"),
    "a stack of terms": (
        lambda p, y: torch.stack([classes(p, y), p.mean(), p.abs().mean(), p.mean()]).mean(),
        "not in",
    ),
    "a statistic": (lambda p, y: (p.flatten(0, 1).T @ p.flatten(0, 1)).mean(), "however many samples"),
}


@pytest.mark.parametrize("name", UNKNOWN)
@pytest.mark.parametrize("where", ["training", "validation", "nowhere"])
def test_what_cannot_be_known_is_warned_of_once_where_batches_are_weighed(name, where):
    (loss_fn, message), model = UNKNOWN[name], token_model()
    handlers = {"training": [Accumulate(2)], "validation": [Validate(batched(SAMPLES, 3))], "nowhere": []}[where]
    with warnings.catch_warnings(record=True, action="always") as caught:
        Engine(TrainStep(model, torch.optim.SGD(model.parameters()), loss_fn)).attach(*handlers).run(
            batched(SAMPLES, 3)
        )
    assert [message in str(each.message) and "counts=" in str(each.message) for each in caught] == [True] * len(
        handlers
    )


@pytest.mark.parametrize("remedy", ["Loss", "counts"])
def test_both_remedies_make_a_hidden_mean_exact(remedy):
    def hidden(logits, targets):
        mean = Hidden.apply(classes(logits, targets.clamp(0), ignore_index=0))
        return Loss(mean, count=(targets > 0).sum()) if remedy == "Loss" else mean

    options = {"counts": lambda batch: (batch[1] > 0).sum()} if remedy == "counts" else {}
    assert_exact(token_model(), token_model(), hidden, EXACT["ignore_index"], **options)


class OwnLoss(nn.Sequential):
    def forward(self, x, labels):
        return self.wrap(classes(super().forward(x)[:, :-1], labels[:, 1:].clamp(0)), labels)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss, _: loss,
        lambda loss, _: loss[None],
        lambda loss, labels: type("Output", (), {"loss": loss, "logits": labels})(),
        lambda loss, labels: {"loss": loss, "logits": labels},
        lambda loss, _: {"one": loss / 4, "other": loss * 0.75},
    ],
)
def test_a_model_that_computes_its_own_loss(wrap, as_dict):
    model, sink = OwnLoss(*token_model()), Recorder()
    model.wrap = wrap
    data = [{"x": x, "labels": y} if as_dict else (x, y) for x, y in batched(SAMPLES, 3)]
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1)))
    engine.attach(Accumulate(2), Validate(data, metrics={"labels": lambda _, y: y.double().mean()}), EventBus(sink))
    metrics, plain = engine.run(data).metrics, token_model()
    shifted = lambda p, y: classes(p[:, :-1], y[:, 1:].clamp(0))  # noqa: E731
    plain_training(plain, torch.optim.SGD(plain.parameters(), lr=0.1), batched(SAMPLES, 6), loss_fn=shifted)
    assert_same(model, plain, 1e-12)
    ((inputs, targets),) = batched(SAMPLES, 11)
    expected = [shifted(plain(inputs), targets).item(), targets.double().mean().item()]
    assert [metrics["valid/loss"], metrics["valid/labels"]] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("wrap", [lambda loss, labels: labels, lambda loss, labels: {"logits": labels}, lambda *_: []])
def test_a_model_that_returns_no_loss_is_told_so(wrap):
    model = OwnLoss(*token_model())
    model.wrap = wrap
    with pytest.raises(ValueError, match=r"must return a scalar.*pass a loss_fn"):
        Engine(TrainStep(model, torch.optim.SGD(model.parameters()))).run(batched(SAMPLES, 3))


def test_a_compiled_loss_hides_its_count_and_says_so():
    def engine_with(**options):
        model = OwnLoss(*token_model())
        model.wrap = lambda loss, _: loss
        step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)
        return Engine(step).attach(Compile(backend="aot_eager"), Accumulate(2), Validate(batched(SAMPLES[:6], 3)))

    with pytest.warns(UserWarning, match="cannot tell"):
        engine_with().run(batched(SAMPLES[:6], 3))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert engine_with(counts=lambda batch: 5 * len(batch[1])).run(batched(SAMPLES[:6], 3)).window.count == 30


def test_a_compiled_model_is_counted_and_validated_as_any_other():
    assert_exact(token_model(), token_model(), EXACT["smoothing"], EXACT["smoothing"], Compile(backend="aot_eager"))


def test_a_validation_keeps_no_graph_of_the_model():
    class Normed(nn.Sequential):
        def forward(self, x, labels):
            hidden = self[0](x)
            hidden = hidden - hidden.mean(-1, keepdim=True)
            hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True))
            graphs.append(hidden.grad_fn)
            return token_loss(self[3](hidden), labels)

    model, graphs = Normed(*token_model()), []
    Validate(batched(SAMPLES, 6), Every(steps=1)).run(Engine(TrainStep(model, torch.optim.SGD(model.parameters()))))
    assert graphs == [None, None]


def test_a_weight_that_follows_a_schedule_draws_no_warning():
    model, weight = token_model(), torch.zeros(())
    step = TrainStep(
        model, torch.optim.SGD(model.parameters()), lambda p, y: p.mean() + weight.add_(1) * p.abs().mean()
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert Engine(step).attach(Accumulate(2)).run(batched(SAMPLES, 2)).step == 3


def validated(data, metrics=None, **options):
    model = token_model()
    step = TrainStep(model, torch.optim.SGD(model.parameters()), classes, **options)
    return Validate(data, metrics=metrics).run(Engine(step))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "metric",
    [
        lambda p, y: classes(p, y, reduction="none").view_as(y).sum(1).mean(),
        lambda p, y: (y >= 0).sum(1).double().mean(),
        lambda p, y: (p.argmax(-1) == y).sum() / (y > 1).sum(),
        lambda p, y: (p.argmax(-1) == y)[y > 0].double().mean().item(),
    ],
)
def test_a_metric_is_weighted_by_its_own_count(metric):
    ((inputs, targets),) = batched(SAMPLES, 11)
    expected = float(metric(token_model()(inputs).detach(), targets))
    assert validated(batched(SAMPLES, 4), {"own": metric})["valid/own"] == pytest.approx(expected, rel=1e-6)


def test_a_metric_whose_count_is_hidden_says_so():
    with pytest.warns(UserWarning, match="metric 'hidden'.*count=") as caught:
        validated(batched(SAMPLES, 2), {"hidden": lambda p, y: p.numpy().mean()})
    assert len(caught) == 1


def test_a_set_with_its_own_forward_is_not_counted_as_the_training_data():
    ((inputs, targets),) = batched(SAMPLES, 11)
    first_tokens = ValidationSet(batched(SAMPLES, 4), forward=lambda model, b: (model(b[0])[:, :1], b[1][:, :1]))
    result = validated(first_tokens, counts=lambda batch: (batch[1] >= 0).sum())["valid/loss"]
    assert result == pytest.approx(classes(token_model()(inputs)[:, :1], targets[:, :1]).item(), abs=1e-12)
