"""Shuffles of any size, weighted draws, and mixtures."""

import itertools
import math
import pickle
import shutil
import tracemalloc
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from camshaft import Events, Loader, Mixture
from camshaft.data.loader import Dealer
from camshaft.data.order import LARGEST_TABLE, Permutation
from camshaft.handlers import Accumulate, Checkpoint
from camshaft.kit import derive_seed
from tests.formats import large_recipe
from tests.support import ROOT, record, weight_engine

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")


def first(loader, batches=None):
    return torch.cat(list(itertools.islice(loader, batches))).numpy()


def whole(size, key):
    return Permutation(size, key).at_each(np.arange(size, dtype=np.uint64)).astype(np.int64)


def is_uniform(counts):
    """Chi-squared within five standard deviations of its mean. Too even fails as well."""
    counts, freedom = np.ravel(counts), np.size(counts) - 1
    return abs(((counts - counts.mean()) ** 2).sum() / counts.mean() - freedom) < 5 * math.sqrt(2 * freedom)


def test_the_keyed_order_is_a_permutation_of_any_size():
    for size in [*range(1, 70), 1000, 1025, 99_991]:
        order = whole(size, key=size)
        assert np.array_equal(np.sort(order), np.arange(size))
        assert [Permutation(size, size).at(position) for position in range(min(size, 9))] == order[:9].tolist()


def test_a_loader_beyond_the_table_gives_each_sample_once(monkeypatch):
    monkeypatch.setattr("camshaft.data.order.LARGEST_TABLE", 100)
    order = first(Loader(range(9001), 700, shuffle=True))
    assert np.array_equal(order, whole(9001, derive_seed("order", 0, 0))) and len(set(order)) == 9001


def test_a_billion_samples_are_well_mixed():
    size, count = 10**9, 40_000
    order, other = (Permutation(size, key).at_each(np.arange(count, dtype=np.uint64)).astype(int) for key in (0, 1))

    def table(one, two):
        return np.bincount(one * 16 + two, minlength=256)

    high, low = order * 16 // size, order % 16
    assert is_uniform(table(high, np.arange(count) * 16 // count)), "where a sample lies follows its position"
    assert is_uniform(table(low, np.arange(count) % 16))
    assert is_uniform(table(high, other * 16 // size)), "one key's order follows another's"
    for lag in (1, 2, 64, math.isqrt(size), math.isqrt(size) + 1):
        assert is_uniform(table(high[lag:], high[:-lag])) and is_uniform(table(low[lag:], low[:-lag])), lag
    assert is_uniform(np.bincount(np.diff(order) % 251))


def test_a_small_keyed_order_is_any_of_the_possible_ones():
    starts = Counter((order.at(0), order.at(1)) for order in map(Permutation, [7] * 4200, range(4200)))
    assert len(starts) == 42 and is_uniform(list(starts.values()))


def test_the_orders_never_change():
    """Checkpoints rely on them."""
    assert first(Loader(range(10**9), 3, shuffle=True), 1).tolist() == [778105809, 581017869, 116581028]
    assert first(Loader(range(8), 8, weights=range(8))).tolist() == [2, 7, 6, 4, 7, 4, 6, 3]
    assert list(Mixture([range(5), range(10, 13)], [0.6, 0.4], 12)) == [0, 12, 2, 10, 1, 4, 11, 3, 10, 2, 4, 11]


def test_small_datasets_keep_the_released_order():
    for size in (11, LARGEST_TABLE):
        expected = np.random.RandomState([5, 0]).permutation(size)[:11]
        assert np.array_equal(first(Loader(range(size), 11, shuffle=True, seed=5), 1), expected)


def indices_trained(data, folder, *handlers, **limits):
    engine, _ = weight_engine(Checkpoint(folder), *handlers, lr=0.0)
    seen = record(engine, Events.ITERATION_STARTED, lambda state: state.batch[0])
    engine.run(data, **limits)
    return torch.cat(seen).tolist()


def pairs(indices):
    return torch.tensor(indices), torch.ones(len(indices))


@pytest.mark.parametrize("samples", [5, lambda step: 5 + step])
def test_a_billion_samples_start_and_resume_with_no_table(samples):
    def run(folder, steps, **options):
        data = Loader(range(10**9), 4, shuffle=True, collate_fn=pairs, **options)
        return indices_trained(data, folder, Accumulate(samples=samples), max_steps=steps, max_epochs=2)

    straight = run("straight", 5)
    tracemalloc.start()
    try:
        assert run("stopped", 2) + run("stopped", 5, num_workers=1) == straight
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert straight == first(Loader(range(10**9), len(straight), shuffle=True), 1).tolist()


def test_a_released_checkpoint_of_a_large_dataset_finishes_its_epoch_in_its_own_order():
    shutil.copytree(ROOT / "tests/formats/large_v1", "old")
    seen = []
    for steps in (4, 6, 8):  # the checkpoints in between must pass the old order on
        engine, data = large_recipe.build("old")
        batches = record(engine, Events.ITERATION_STARTED, lambda state: state.batch[0].tolist())
        if steps == 8:
            engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=7), engine.terminate_epoch)
        engine.run(data, max_steps=steps)
        seen += batches
    assert large_recipe.SIZE > LARGEST_TABLE
    assert seen[:5] == np.random.RandomState([0, 0]).permutation(large_recipe.SIZE)[6:21].reshape(5, 3).tolist()
    (loader := large_recipe.build("new")[1]).set_epoch(1)
    assert seen[5:] == [next(iter(loader))[0].tolist()]


def test_weighted_draws_have_their_proportions_and_are_independent():
    weights = np.tile([0.0, 1, 2, 5], 5000)
    loader = Loader(range(20_000), 5000, weights=weights)
    one, two = first(loader), first(loader)
    counts = np.bincount(one % 4, minlength=4)
    assert len(one) == 20_000 and counts[0] == 0 and (one != two).mean() > 0.99
    assert counts[1:] == pytest.approx([2500, 5000, 12_500], abs=280)  # four standard deviations
    assert is_uniform(np.bincount(one[1:] // 2000 * 10 + one[:-1] // 2000))


@pytest.mark.parametrize("scale", [1e-320, 1e308])
def test_the_size_of_the_weights_does_not_matter(scale):
    assert np.array_equal(*(first(Loader(range(6), 6, weights=[0, 0, x, x, x, 0])) for x in (1, scale)))


def test_weighted_draws_are_the_same_with_workers_another_batch_size_and_a_resume():
    def data(size, **options):
        return Loader(range(20), size, weights=torch.arange(20), collate_fn=pairs, **options)

    straight = indices_trained(data(20), "straight", max_epochs=2)
    parts = [
        indices_trained(data(size, **options), "stopped", Accumulate(samples=6), max_steps=steps)
        for size, steps, options in ((4, 2, {}), (3, 5, {"num_workers": 2, "persistent_workers": True}), (6, 8, {}))
    ]
    assert list(itertools.chain(*parts)) == straight and len(set(straight[:20])) < 20


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda x: Loader(range(20), 2, weights=[x] + [1] * 19, collate_fn=pairs), "data.weights"),
        (lambda x: Loader(Mixture([range(3)] * 2, [x, 1], 20), 2, collate_fn=pairs), "data.mixture.weights"),
        (lambda x: Loader(Mixture([range(x + 2)], [1], 20), 2, collate_fn=pairs), "data.mixture.lengths"),
    ],
)
def test_a_change_of_weights_or_sources_is_another_experiment(make, setting, tmp_path):
    indices_trained(make(1), "run", max_steps=2)
    indices_trained(make(1), "run", max_steps=3)
    with pytest.warns(UserWarning) as caught:
        engine, _ = weight_engine(Checkpoint("run", keep_last=1))
        engine.run(make(2), max_steps=5)
    assert any(f"{setting} was" in str(each.message) for each in caught)
    assert (tmp_path / "run/step_00000003").exists(), "the other experiment's checkpoint was not kept"


def labelled(sizes):
    return [[(source, index) for index in range(size)] for source, size in enumerate(sizes)]


WEIGHTS = st.lists(st.floats(1e-3, 1) | st.sampled_from([0, 1, 2, 3, 5, 8, 13, 100]), min_size=1, max_size=12)


@given(WEIGHTS.filter(any))
def test_a_mixture_keeps_its_proportions_over_every_prefix(weights):
    check_proportions(weights, 300)


def test_it_does_so_for_one_large_source_among_many_small_ones():
    check_proportions([100] + [1] * 100, 600)


def check_proportions(weights, length):
    sources = [source for source, _ in Mixture(labelled([3] * len(weights)), weights, length)]
    counts = np.cumsum(np.eye(len(weights))[sources], axis=0)
    assert np.abs(counts - np.outer(np.arange(1, length + 1), np.divide(weights, sum(weights)))).max() < 1.7
    assert all(weights[source] for source in sources)


def test_each_source_is_shuffled_and_used_up_before_it_repeats():
    sizes = 1, 20, 33
    samples = list(Mixture(labelled(sizes), [1, 4, 5], 200))
    for source, size in enumerate(sizes):
        own = [index for which, index in samples if which == source]
        rounds = [tuple(own[at : at + size]) for at in range(0, len(own) - size + 1, size)]
        assert len(rounds) >= 3 and all(sorted(each) == list(range(size)) for each in rounds)
        assert size == 1 or len({*rounds, tuple(range(size))}) == len(rounds) + 1
    assert samples != list(Mixture(labelled(sizes), [1, 4, 5], 200, seed=1))


def test_a_mixture_is_read_anywhere_with_nothing_stored():
    mixture = Mixture([range(10**9), range(-(10**7), 0)], [0.7, 0.3], length=10**15)
    size, far = len(pickle.dumps(mixture)), range(10**15 - 1000, 10**15)
    samples = [mixture[index] for index in far]
    assert abs(sum(sample >= 0 for sample in samples) - 1000 * Fraction(7, 10)) <= 1 and len(set(samples)) == 1000
    assert mixture.__getitems__(list(far)) == samples and mixture[-1] == samples[-1]
    assert len(pickle.dumps(mixture)) < size + 1000
    with pytest.raises(IndexError):
        mixture[10**15]


def test_a_mixture_of_the_sources_lengths_serves_as_lengths():
    sources = ["a", "bbbb", "cc"], ["ddd", "eeeee"]
    lengths = Mixture([list(map(len, source)) for source in sources], [3, 2], 5)
    assert list(Loader(Mixture(sources, [3, 2], 5), 5, lengths=lengths)) == [["eeeee", "bbbb", "ddd", "cc", "a"]]


def test_a_sample_of_weight_zero_is_not_even_lent_as_a_filler():
    assert Dealer(Loader(range(4), 3, weights=[0, 1, 0, 1])).any_batch().tolist() == [1, 3]


def test_a_mixture_resumes_with_workers():
    mixture = Mixture([range(5), range(10, 17)], [2, 1], 10**9)
    parts = [
        indices_trained(Loader(mixture, 4, collate_fn=pairs, num_workers=workers), "run", max_steps=steps)
        for steps, workers in ((3, 2), (8, 0))
    ]
    assert parts[0] + parts[1] == [mixture[index] for index in range(32)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Loader(range(3), 1, weights=[1, -1, 1]), r"weights\[1\] is -1"),
        (lambda: Loader(range(3), 1, weights=torch.tensor([1, 1, math.nan])), r"weights\[2\] is nan"),
        (lambda: Loader(range(3), 1, weights=[1, math.inf, 1]), r"weights\[1\] is inf"),
        (lambda: Loader(range(3), 1, weights=[0, 0, 0]), "weights has no number above 0"),
        (lambda: Loader(range(3), 1, weights=[1, 2]), "weights must have one number for each of the 3 samples.* 2"),
        (lambda: Loader(range(3), 1, weights={0: 1, 1: 1, 2: 1}), "weights must be a list.*not a dict"),
        (lambda: Loader(range(3), 1, lengths=[1, 2, 3, 4]), "lengths must have one number for each of the 3"),
        (lambda: Loader(range(3), 1, lengths=[[1], [2], [3]]), r"lengths must have.*the shape \(3, 1\)"),
        (lambda: Loader(range(3), 1, lengths=[[1], [2, 2], [3]]), "lengths must be a list"),
        (lambda: Loader(range(3), 1, lengths=[1, None, 3]), r"lengths\[1\] is nan"),
        (lambda: Loader(range(3), 1, lengths=len), "lengths must be a list"),
        (lambda: Mixture([range(3), []], [1, 1], 5), r"datasets\[1\] is empty"),
        (lambda: Mixture([range(3), iter([])], [1, 1], 5), r"datasets\[1\] needs __len__"),
        (lambda: Mixture([], [], 5), "datasets must be a list with at least one"),
        (lambda: Mixture([range(3)] * 2, [1], 5), "weights must have one number for each of the 2 datasets"),
        (lambda: Mixture([range(3)] * 2, [1, -0.5], 5), r"weights\[1\] is -0.5"),
        (lambda: Mixture([range(3)] * 2, [math.nan, 1], 5), r"weights\[0\] is nan"),
        (lambda: Mixture([range(3)], [1], 1e9), "length must be a whole number"),
        (lambda: Mixture([range(3)], [1], 10**19), "length must be below"),
    ],
)
def test_bad_input_is_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_dataset_that_outgrows_its_weights_is_refused():
    loader = Loader(dataset := [1, 2], 1, weights=[1, 1])
    dataset.append(3)
    with pytest.raises(ValueError, match="weights has 2 numbers, but the dataset now has 3"):
        list(loader)
