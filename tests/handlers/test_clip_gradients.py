import pytest
import torch
from torch import nn

from camshaft import Engine, TrainStep
from camshaft.handlers import Accumulate, ClipGradients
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


def test_sparse_gradients():
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), lambda p, y: p.mean() * 10))
    engine.attach(ClipGradients(1.0)).run([(torch.tensor([1, 1]), torch.zeros(2))])
    assert model.weight.flatten().tolist() == pytest.approx([0, -1, 0])


@pytest.mark.parametrize("options", [{}, {"max_norm": 0}, {"max_norm": 1, "max_value": 1}, {"max_value": float("nan")}])
def test_bad_options(options):
    with pytest.raises(ValueError, match="max_"):
        ClipGradients(**options)
