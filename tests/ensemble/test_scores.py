import copy
import math

import numpy as np
import pytest
import scoringrules
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from camshaft.ensemble.scores import CRPSLoss, crps, latitude_weights


def pairwise(ensemble, target, alpha=1.0):
    """The definition, in float64, with the members on axis 1."""
    x, m = ensemble.double(), ensemble.shape[1]
    skill = (x - target.double().unsqueeze(1)).abs().mean(1)
    spread = (x.unsqueeze(1) - x.unsqueeze(2)).abs().sum((1, 2))
    return skill - spread * (alpha / (2 * m * (m - 1)) + (1 - alpha) / (2 * m * m))


def forecast(members=4, shape=(3, 2, 4, 5), ties=False):
    ensemble = torch.randn(shape[0], members, *shape[1:], dtype=torch.float64)
    target = torch.randn(shape, dtype=torch.float64)
    if ties:
        ensemble, target = ensemble.round(), target.round()
    return ensemble.requires_grad_(), target


def gradient(loss, tensor):
    return torch.autograd.grad(loss, tensor)[0]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize(("alpha", "expected"), [(0, 1.5), (0.95, 1.025), (1, 1.0)])
def test_members_one_and_three_against_zero(alpha, expected):
    assert crps(torch.tensor([[1.0, 3.0]]), torch.zeros(1), alpha=alpha).item() == pytest.approx(expected)


def test_samples_are_not_mixed_with_members():
    assert crps(torch.tensor([[1.0, 3.0], [11.0, 13.0]]), torch.tensor([0.0, 10.0])) == 1.0


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("members", [2, 3, 16, 128, 129])
@pytest.mark.parametrize(("alpha", "estimator"), [(1, "fair"), (0, "nrg")])
def test_matches_scoringrules(alpha, estimator, members, ties):
    ensemble, target = forecast(members, (3, 7), ties)
    expected = scoringrules.crps_ensemble(
        target.numpy(), ensemble.detach().numpy(), m_axis=1, estimator=estimator, backend="numpy"
    )
    assert_equal(crps(ensemble, target, alpha=alpha, reduction="none"), torch.from_numpy(expected))


@pytest.mark.parametrize("members", [2, 5, 129])
def test_tied_members_get_the_gradient_of_the_definition(members):
    ensemble, target = forecast(members, (3, 7), ties=True)
    expected = gradient(pairwise(ensemble, target, 0.95).mean(), ensemble)
    assert_equal(gradient(crps(ensemble, target, alpha=0.95), ensemble), expected)


@pytest.mark.parametrize("alpha", [0, 0.95, 1])
def test_gradcheck(alpha):
    inputs = [tensor.requires_grad_() for tensor in forecast(3, (2, 3))]
    weights = torch.rand(3, dtype=torch.float64)

    def score(ensemble, target):
        return crps(ensemble, target, alpha=alpha, weights=weights)

    assert torch.autograd.gradcheck(score, inputs)
    assert torch.autograd.gradgradcheck(lambda *tensors: score(*tensors) ** 2, inputs)


@pytest.mark.parametrize("member_dim", [0, 2, -1, -3])
def test_members_on_any_axis(member_dim):
    ensemble, target = forecast()
    moved = ensemble.movedim(1, member_dim)
    assert_equal(CRPSLoss(member_dim=member_dim)(moved, target), pairwise(ensemble, target).mean())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_accurate_near_280_kelvin(dtype):
    ensemble, target = (280 + 2 * x.detach() for x in forecast(16, (4, 4096)))
    ensemble, target = ensemble.to(dtype).requires_grad_(), target.float()
    with torch.autocast("cpu", dtype=dtype, enabled=dtype != torch.float32):
        score = crps(ensemble, target)
    expected = pairwise(ensemble, target).mean()
    assert score.dtype == torch.float32
    assert score.item() == pytest.approx(expected.item(), rel=1e-6)
    exact = ensemble.detach().double().requires_grad_()
    slopes = gradient(pairwise(exact, target).sum(), exact)
    actual = gradient(score * target.numel(), ensemble)
    torch.testing.assert_close(actual.double(), slopes, rtol=1e-2, atol=1e-7)


def test_many_float32_weights_sum_accurately():
    ensemble, target = torch.ones(400, 1, 33, 49), torch.zeros(400, 33, 49)
    weights = latitude_weights(torch.linspace(50, 58, 33))
    assert crps(ensemble, target, alpha=0, weights=weights).item() == pytest.approx(1, abs=5e-7)


@pytest.mark.parametrize("members", [4, 64, 256])
def test_memory_is_linear_in_the_members(members):
    ensemble, target = forecast(members, (2, 50))
    saved, made = [], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Sizes(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        crps(ensemble, target)
    assert sum(saved) <= ensemble.numel() + 4
    assert max(made) == ensemble.numel()


def test_latitude_variable_and_mask_weights():
    ensemble, target = forecast()
    weights = latitude_weights([60, 30, 0, -45]).double() * torch.tensor([1.0, 0.25])[:, None, None]
    mask = torch.rand(4, 5) > 0.3
    full = (weights * mask).expand_as(target)
    weighted = pairwise(ensemble, target) * full
    assert_equal(crps(ensemble, target, weights=weights, mask=mask, reduction="none"), weighted)
    assert_equal(crps(ensemble, target, weights=weights, mask=mask), weighted.sum() / full.sum())
    assert_equal(CRPSLoss(weights=7 * weights, mask=mask)(ensemble, target), weighted.sum() / full.sum())


@pytest.mark.parametrize("members", [3, 129])
@pytest.mark.parametrize("option", ["mask", "weights", "ignore_nan"])
def test_masked_nan_stays_out_of_score_and_gradient(option, members):
    ensemble, target = forecast(members, (3, 7))
    keep = torch.rand(target.shape) > 0.4
    expected = pairwise(ensemble, target)[keep].mean()
    options = {option: {"mask": keep, "weights": keep.double(), "ignore_nan": True}[option]}
    score = crps(ensemble, target.masked_fill(~keep, math.nan), **options)
    assert_equal(score, expected)
    assert_equal(gradient(score, ensemble), gradient(expected, ensemble))


def test_everything_masked_is_zero_with_zero_gradient():
    ensemble, target = forecast()
    loss, missing = CRPSLoss(ignore_nan=True), torch.full_like(target, math.nan)
    score = loss(ensemble, missing)
    assert score == 0 and loss.count_targets(missing) == 0
    assert not gradient(score, ensemble).any()
    assert crps(ensemble[:0], target[:0]) == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_overflow_shows_in_score_and_gradient(bad):
    ensemble, target = forecast()
    ensemble.data[0, 0, 0, 0, 0] = bad
    score = crps(ensemble, target, ignore_nan=True)
    assert not score.isfinite() and not gradient(score, ensemble).isfinite().all()


@pytest.mark.parametrize("ignore_nan", [False, True])
def test_counts_make_a_split_batch_exact(ignore_nan):
    ensemble, target = forecast(shape=(5, 2, 4, 5))
    weights, mask = torch.rand(2, 4, 1), torch.rand(4, 5) > 0.3
    full = (weights * mask).double().expand_as(target).clone()
    scores = pairwise(ensemble, target)
    if ignore_nan:
        missing = torch.rand(target.shape) > 0.5
        missing[1] = True
        target, full = target.masked_fill(missing, math.nan), full * ~missing
    loss = CRPSLoss(weights=weights, mask=mask, ignore_nan=ignore_nan)
    parts = list(zip(ensemble.split([1, 1, 3]), target.split([1, 1, 3]), strict=True))
    count = sum(loss.count_targets(y) for _, y in parts)
    joined = sum(loss(x, y) * loss.count_targets(y) for x, y in parts) / count
    expected = (scores * full).sum() / full.sum()
    assert float(count) == pytest.approx(full.sum().item(), abs=1e-11)
    assert_equal(joined, expected)
    assert_equal(gradient(joined, ensemble), gradient(expected, ensemble))


def test_loss_and_count_read_no_value_from_the_device():
    loss = CRPSLoss(weights=torch.tensor([1.0, 3.0]))
    ensemble, target = torch.empty(5, 4, 2, device="meta"), torch.empty(5, 2, device="meta")
    assert loss(ensemble, target).shape == ()
    count = loss.to("meta").count_targets(target)
    assert type(count) is float and count == 20
    assert loss.weights.is_meta
    assert CRPSLoss(ignore_nan=True).count_targets(target).is_meta


def test_loss_keeps_its_own_copy_of_the_weights():
    ensemble, target = forecast(shape=(3, 2))
    weights = torch.tensor([1.0, 0.0])
    loss = CRPSLoss(weights=weights)
    weights[1] = 5
    assert_equal(copy.deepcopy(loss)(ensemble, target), pairwise(ensemble, target)[:, 0].mean())


def test_one_member():
    ensemble, target = forecast(1)
    assert_equal(crps(ensemble, target, alpha=0), (ensemble[:, 0] - target).abs().mean())
    with pytest.raises(ValueError, match=r"at least 2 members.*EnsembleGather"):
        crps(ensemble, target)


@pytest.mark.parametrize(
    ("ensemble", "target"), [((4, 3), (4, 3)), ((4, 3, 5), (4, 1, 5)), ((4, 3, 5), (5,)), ((4,), ())]
)
def test_wrong_shapes_are_refused(ensemble, target):
    with pytest.raises(ValueError, match="member_dim"):
        crps(torch.zeros(ensemble), torch.zeros(target))


def test_bad_options_are_refused():
    ensemble, target = forecast()
    with pytest.raises(ValueError, match=r"weights of shape \[4\] cannot be broadcast"):
        crps(ensemble, target, weights=torch.ones(4))
    with pytest.raises(ValueError, match="reduction must be one of"):
        crps(ensemble, target, reduction="max")
    with pytest.raises(TypeError, match="must be tensors"):
        crps({"x": ensemble}, target)
    for alpha in -0.1, 1.1, math.nan:
        with pytest.raises(ValueError, match="alpha must be"):
            CRPSLoss(alpha=alpha)
    for weight in -1.0, math.nan:
        with pytest.raises(ValueError, match="finite and not negative"):
            CRPSLoss(weights=torch.tensor([1.0, weight]))


def test_latitude_weights():
    expected = torch.tensor([[0.0], [1.0], [2.0], [1.0]])
    torch.testing.assert_close(latitude_weights([90, 60, 0, -60]), expected)
    torch.testing.assert_close(latitude_weights(np.array([-60.0, 0, 60, 90])[::-1]), expected)
    assert_equal(latitude_weights(torch.tensor([90, 60, 0, -60.0]).double()), expected.double())
    assert latitude_weights(torch.tensor([-90.0, 0, 90])).min() >= 0
    for bad in [0, 180], [[0, 1]], [], [math.nan]:
        with pytest.raises(ValueError, match="degrees from -90 to 90"):
            latitude_weights(bad)


@pytest.mark.parametrize("members", [5, 128])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("ties", [False, True])
def test_points_that_are_taken_in_blocks(monkeypatch, ties, threads, members):
    monkeypatch.setattr("camshaft.ensemble.ranking._VALUES_IN_CACHE", 7 * members // threads)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    ensemble, target = forecast(members, ties=ties)
    ours, expected = crps(ensemble, target), pairwise(ensemble, target).mean()
    assert_equal(ours, expected)
    wanted = gradient(expected, ensemble)
    assert_equal(gradient(ours, ensemble), wanted)
    assert_equal(torch.func.grad(crps)(ensemble.detach(), target), wanted)
