import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from ignite.metrics import Accuracy, ConfusionMatrix
from torch import nn

from camshaft import Loader, evaluate
from tests.inference.sources import SOURCES
from tests.support import batched, token_loss, token_model, token_samples

LABELLED = [(x[0], y[0]) for x, y in token_samples(11)]


@pytest.mark.parametrize("source", SOURCES)
def test_the_loss_is_the_mean_over_all_targets(source):
    model, samples = token_model(dropout=0.5), token_samples(11)
    scores = evaluate(model, SOURCES[source](samples, 3), token_loss)
    inputs, targets = batched(samples, 11)[0]
    assert scores == {"loss": pytest.approx(token_loss(model.eval()(inputs), targets).item(), abs=1e-14)}


@pytest.mark.parametrize("loss_fn", [nn.CrossEntropyLoss(), None])
def test_metrics_of_each_kind_with_and_without_a_loss(loss_fn):
    model, (inputs, targets) = token_model(), batched(LABELLED, 11)[0]
    metrics = {
        "ignite": Accuracy(),
        "torchmetrics": torchmetrics.Accuracy("multiclass", num_classes=5),
        "function": lambda logits, targets: (logits.argmax(1) == targets).double().mean(),
    }
    expected = dict.fromkeys(metrics, (model(inputs).argmax(1) == targets).double().mean().item())
    expected |= {"loss": loss_fn(model(inputs), targets).item()} if loss_fn else {}
    for _ in range(2):
        scores = evaluate(model, Loader(LABELLED, 4), loss_fn, metrics={**metrics, "matrix": ConfusionMatrix(5)})
        assert scores.pop("matrix").sum(1).tolist() == targets.bincount(minlength=5).tolist()
        assert scores == pytest.approx(expected)


def test_a_models_own_loss_and_a_forward_function():
    class OwnLoss(nn.Module):
        def forward(self, inputs, labels):
            return F.cross_entropy(model(inputs), labels)

    model, named = token_model(), Loader([{"inputs": x, "labels": y} for x, y in LABELLED], 4)
    expected = {"loss": pytest.approx(OwnLoss()(*batched(LABELLED, 11)[0]).item(), abs=1e-14)}
    assert evaluate(OwnLoss(), Loader(LABELLED, 4)) == evaluate(OwnLoss(), named) == expected
    assert evaluate(model, named, F.cross_entropy, forward=lambda m, b: (m(b["inputs"]), b["labels"])) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": torch.relu}, "model must be"),
        ({"data": []}, "evaluation data is empty"),
        ({"loss_fn": nn.MSELoss}, "loss_fn must be"),
        ({"loss_fn": nn.MSELoss(reduction="sum")}, "reduction='sum'"),
        ({"metrics": [Accuracy()]}, "metrics must be a dict"),
        ({"forward": "logits"}, "forward must be"),
        ({"loss_fn": None, "data": [torch.ones(2, 4).double()]}, "With no loss_fn.*pass a loss_fn"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(**{"model": token_model(), "data": Loader(LABELLED, 4), "loss_fn": token_loss, **options})


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5], dtype=torch.float64), ignore_index=1, label_smoothing=0.1),
        nn.NLLLoss(),
        nn.MSELoss(),
        nn.L1Loss(),
    ],
)
def test_torchs_own_losses_over_many_uneven_batches(loss_fn):
    sizes, over_classes = [1 + index % 5 for index in range(40)], hasattr(loss_fn, "ignore_index")
    outputs = torch.randn(sum(sizes), 3, dtype=torch.float64)
    targets = torch.randint(3, (sum(sizes),)) if over_classes else torch.randn_like(outputs)
    batches = list(zip(outputs.split(sizes), targets.split(sizes), strict=True))
    assert evaluate(nn.Identity(), batches, loss_fn)["loss"] == pytest.approx(
        loss_fn(outputs, targets).item(), abs=1e-12
    )
