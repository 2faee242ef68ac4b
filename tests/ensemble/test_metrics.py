import copy
import math

import ignite.distributed
import numpy as np
import pytest
import scoringrules
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError

from camshaft.ensemble.metrics import CRPS, MAE, RMSE, AnomalyCorrelation, RankHistogram, SpreadSkill

NAMES = ["crps", "kernel", "rmse", "mae", "acc", "spread", "ranks"]
CLIMATOLOGY = np.linspace(279, 281, 5)


def build(name, **options):
    return {
        "crps": lambda: CRPS(**options),
        "kernel": lambda: CRPS(alpha=0, **options),
        "rmse": lambda: RMSE(**options),
        "mae": lambda: MAE(**options),
        "acc": lambda: AnomalyCorrelation(torch.from_numpy(CLIMATOLOGY), **options),
        "spread": lambda: SpreadSkill(**options),
        "ranks": lambda: RankHistogram(**options),
    }[name]()


def reference(name, ensemble, target, weights=1.0):
    x, y = ensemble.double().numpy(), target.double().numpy()
    w, members = np.broadcast_to(np.asarray(weights, dtype=float), y.shape), x.shape[1]

    def mean(values):
        return np.average(values, weights=w)

    forecast, observed = x.mean(1) - CLIMATOLOGY, y - CLIMATOLOGY
    error = np.sqrt(mean((x.mean(1) - y) ** 2))
    return {
        "crps": mean(scoringrules.crps_ensemble(y, x, m_axis=1, estimator="fair", backend="numpy")),
        "kernel": mean(scoringrules.crps_ensemble(y, x, m_axis=1, estimator="nrg", backend="numpy")),
        "rmse": error,
        "mae": mean(abs(x.mean(1) - y)),
        "acc": mean(forecast * observed) / np.sqrt(mean(forecast**2) * mean(observed**2)),
        "spread": np.sqrt((members + 1) / members * mean(x.var(1, ddof=1))) / error,
        "ranks": [mean((x < y[:, None]).sum(1) == rank) for rank in range(members + 1)],
    }[name]


def forecast():
    return 280 + torch.randn(7, 3, 4, 5), 280 + torch.randn(7, 4, 5)


def score(metric, *batches):
    for batch in batches:
        metric.update(batch)
    return metric.compute()


def assert_equal(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", NAMES)
def test_unequal_batches_on_an_engine_match_numpy(name):
    ensemble, target = forecast()
    engine = Engine(lambda _, batch: {"y_pred": batch[0], "y": batch[1]})
    build(name).attach(engine, "score")
    state = engine.run(list(zip(ensemble.split(3), target.split(3), strict=True)), max_epochs=2)
    assert_equal(state.metrics["score"], reference(name, ensemble, target))


@pytest.mark.parametrize("name", NAMES)
def test_weights_mask_and_missing_targets(name):
    ensemble, target = forecast()
    weights, mask, missing = torch.rand(4, 1), torch.rand(4, 5) > 0.3, torch.rand(7, 4, 5) > 0.7
    metric = build(name, weights=weights, mask=mask, ignore_nan=True, member_dim=-1)
    holed = ensemble.masked_fill(~mask, math.nan).movedim(1, -1), target.masked_fill(missing, math.nan)
    assert_equal(score(metric, holed), reference(name, ensemble, target, weights * mask * ~missing))


@pytest.mark.parametrize("name", NAMES)
def test_a_nan_that_is_not_masked_shows(name):
    ensemble, target = forecast()
    ensemble[0, 0, 0, 0] = math.nan
    assert np.isnan(np.asarray(score(build(name), (ensemble, target)))).all()


@pytest.mark.parametrize("name", NAMES)
def test_copies_and_saved_states_carry_on(name):
    ensemble, target = (x.round() for x in forecast())  # ties, so that the random draws matter
    first, second = (ensemble[:3], target[:3]), (ensemble[3:], target[3:])
    metric, restored = build(name), build(name)
    metric.update(first)
    state, twin = metric.state_dict(), copy.deepcopy(metric)
    expected = score(metric, second)
    restored.load_state_dict(state)
    assert_equal(score(restored, second), expected)
    assert_equal(score(twin, second), expected)


@pytest.mark.parametrize("name", NAMES)
def test_an_idle_rank_joins_two_that_saw_the_same_batch(name, monkeypatch):
    batch, sent = forecast(), []
    monkeypatch.setattr(ignite.distributed, "get_world_size", lambda: 3)
    monkeypatch.setattr(ignite.distributed, "all_reduce", lambda value, op="SUM": sent.append(value) or value)
    score(build(name), batch)

    def reduce(value, op="SUM"):
        theirs = sent.pop(0)
        assert np.shape(value) == np.shape(theirs)
        return max(value, theirs) if op == "MAX" else value + 2 * theirs

    monkeypatch.setattr(ignite.distributed, "all_reduce", reduce)
    assert_equal(build(name).compute(), reference(name, *batch))
    assert not sent


@pytest.mark.parametrize("name", NAMES)
def test_nothing_scored_is_an_error(name):
    with pytest.raises(NotComputableError, match="no batch"):
        build(name).compute()
    with pytest.raises(NotComputableError, match="masked"):
        score(build(name, mask=torch.zeros(5, dtype=torch.bool)), forecast())


def test_a_calibrated_pair_has_spread_equal_to_skill_and_a_flat_histogram():
    batch = torch.randn(100_000, 2), torch.randn(100_000)
    assert score(SpreadSkill(), batch) == pytest.approx(1.0, abs=0.01)
    assert score(RankHistogram(), batch).tolist() == pytest.approx([1 / 3] * 3, abs=0.01)


def test_ties_take_a_random_tied_rank_from_the_metrics_own_generator():
    batch = torch.tensor([-1.0, 0, 0, 1]).expand(30_000, 4), torch.zeros(30_000)
    before = torch.get_rng_state()
    first, again, other = (score(RankHistogram(seed=seed), batch).tolist() for seed in (0, 0, 1))
    assert first == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3, 0], abs=0.01)
    assert first == again != other
    assert torch.equal(before, torch.get_rng_state())


def test_each_batch_draws_new_ties():
    batches = [(torch.zeros(1, 1), torch.zeros(1))] * 400
    assert score(RankHistogram(), *batches).tolist() == pytest.approx([0.5, 0.5], abs=0.1)


def test_mistakes_are_named():
    ensemble, target = forecast()
    with pytest.raises(ValueError, match="member_dim"):
        RMSE().update((target, target))
    for metric in CRPS(), SpreadSkill():
        with pytest.raises(ValueError, match="at least 2 members"):
            metric.update((ensemble[:, :1], target))
    with pytest.raises(ValueError, match="number of members changed"):
        score(RankHistogram(), (ensemble, target), (ensemble[:, :2], target))
    with pytest.raises(ValueError, match="climatology of shape"):
        AnomalyCorrelation(torch.zeros(9, 4, 5)).update((ensemble, target))
