"""The quick ways to read a batch give the bits that seeding every sample gives."""

import functools
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset, default_collate

from camshaft import Loader, Mixture
from camshaft.data import draws, randomness
from camshaft.kit import derive_seed, preserved_randomness, random_state
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")


def as_released(dataset, size, collate=default_collate, epochs=2):
    """The first release's loader, without shuffling."""
    with preserved_randomness():
        for epoch in range(epochs):
            for first in range(0, len(dataset), size):
                samples = []
                for position in range(first, min(first + size, len(dataset))):
                    seed = derive_seed(0, epoch, position)
                    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed % 2**32)
                    samples.append(dataset[position])
                yield collate(samples)


def two_epochs(dataset, size, **options):
    loader = Loader(dataset, size, **options)
    return [*loader, *loader]


def reading_twice(test):
    @functools.wraps(test)
    def quiet(**arguments):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*was read a second time")
            test(**arguments)

    return quiet


def with_the_state_put_back():
    with torch.random.fork_rng([]):
        return torch.rand(()).item()


DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "random": random.random,
    "numpy": np.random.rand,
    "random's kept normal": lambda: random.gauss(0, 1),
    "numpy's kept normal": np.random.randn,
    "put back": with_the_state_put_back,
    "torch's generator by name": lambda: torch.rand((), generator=torch.random.default_generator).item(),
    "torch's seed": lambda: np.random.default_rng(torch.initial_seed()).random(),
    "random's state": lambda: float(random.getstate()[1][1]),
    "numpy's state": lambda: float(np.random.get_state()[1][0]),
}


class Sometimes:
    def __init__(self, draw=random.random, at=()):
        self.draw, self.at, self.reads = draw, at, 0

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.reads += 1
        return index + (self.draw() if index in self.at else 0.0)


def host_state():
    state = random_state()
    numpy = state["numpy"]
    return (
        state["torch"].tolist(),
        state["python"],
        numpy["state"]["key"].tolist(),
        numpy["state"]["pos"],
        numpy["gauss"],
    )


@reading_twice
@pytest.mark.parametrize("at", [range(14), [1], [7], [13]])
@pytest.mark.parametrize("draw", DRAWS)
def test_draws_are_as_released_and_leave_the_training_alone(draw, at):
    random.seed(1), np.random.seed(1), random.gauss(0, 1), np.random.randn()  # each now keeps a second normal
    before, names = host_state(), (torch.random.default_generator, random.getstate, np.random.get_state)
    assert_same(two_epochs(Sometimes(DRAWS[draw], at), 3), list(as_released(Sometimes(DRAWS[draw], at), 3)))
    assert host_state() == before
    assert names == (torch.random.default_generator, random.getstate, np.random.get_state)
    assert type(torch.random) is type(random)


@reading_twice
def test_the_bits_are_those_that_the_first_release_gave():
    batches = two_epochs(Sometimes(lambda: DRAWS["torch"]() + random.random() + np.random.rand(), [9]), 3, shuffle=True)
    assert [x for x in torch.cat(batches).tolist() if x % 1] == [10.389595586705934, 9.84486372474207]


@reading_twice
def test_the_trainings_own_draws_between_batches_go_on_undisturbed():
    def own_draws(data):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        return [[draw() for draw in DRAWS.values()] for _ in data]

    assert own_draws(Loader(Sometimes(np.random.randn, [10]), 3)) == own_draws(range(5))


@reading_twice
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("samples_at", "collate_from"), [((), 0), ((), 6), ([11], 0), ([4], 9)])
def test_a_collate_function_draws_as_released(samples_at, collate_from, workers):
    def collate(samples):
        return torch.tensor(samples) + (torch.rand(len(samples)) + random.random() if samples[0] >= collate_from else 0)

    found = two_epochs(Sometimes(at=samples_at), 3, collate_fn=collate, num_workers=workers)
    assert_same(found, list(as_released(Sometimes(at=samples_at), 3, collate)))


def test_only_the_first_batch_is_seeded_where_nothing_draws_and_each_sample_is_read_once(monkeypatch):
    seeds, dataset, seed_host = [], Sometimes(), randomness.seed_host
    monkeypatch.setattr(randomness, "seed_host", lambda seed: seeds.append(seed) or seed_host(seed))
    two_epochs(dataset, 3)
    assert (len(seeds), dataset.reads) == (3, 28)


def test_every_sample_is_seeded_where_draws_could_go_unnoticed():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        dataset = Sometimes(np.random.rand, [7])
        assert not draws.can_be_noticed()
        assert_same(two_epochs(dataset, 3), list(as_released(Sometimes(np.random.rand, [7]), 3)))
        assert dataset.reads == 28
    finally:
        np.random.set_bit_generator(usual)


def test_a_dataset_with_a_generator_of_its_own_is_never_read_twice():
    class Both(Sometimes):
        def __getitem__(self, index):
            return super().__getitem__(index) + self.own.random()

    one, other = Both(at=[7]), Both(at=[7])
    one.own, other.own = random.Random(0), random.Random(0)
    assert_same(two_epochs(one, 3), list(as_released(other, 3)))


@reading_twice
def test_an_error_counts_only_if_it_comes_with_the_samples_own_seed():
    def fails_unless_seeded():
        return 1 / (torch.initial_seed() != 0)

    assert_same(two_epochs(Sometimes(fails_unless_seeded, [7]), 3), list(as_released(Sometimes(lambda: 1.0, [7]), 3)))
    with pytest.raises(ZeroDivisionError):
        two_epochs(Sometimes(lambda: 1 / 0, [7]), 3)


class InPlace(Sometimes):
    """A second read within a pass gives another value."""

    def __init__(self, at=(), seeded=False):
        super().__init__(at=at)
        self.values, self.seeded = [1.0] * 14, seeded

    def __getitem__(self, index):
        if self.seeded:
            torch.initial_seed()
        self.values[index] /= 2
        return super().__getitem__(index) + self.values[index]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_second_read_gets_one_warning_whose_remedy_works(workers):
    with warnings.catch_warnings(record=True, action="always") as said:
        two_epochs(InPlace(at=[7, 10]), 3, num_workers=workers)
    (text,) = [str(each.message) for each in said if "second time" in str(each.message)]
    assert "in place" in text and "call torch.initial_seed()" in text
    found = list(Loader(InPlace(at=[7, 10], seeded=True), 3, num_workers=workers))
    assert_same(found, list(as_released(InPlace(at=[7, 10]), 3, epochs=1)))


def test_a_collate_function_that_changes_its_rows_is_called_once_a_batch():
    def collate(rows):
        labels = torch.tensor([row.pop("label") for row in rows])
        return labels + (torch.rand(()) if 9 in labels else 0)

    one, other = ([{"label": label} for label in range(14)] for _ in range(2))
    assert_same(list(Loader(one, 3, collate_fn=collate)), list(as_released(other, 3, collate, epochs=1)))


class Batched(Sometimes):
    calls = 0

    def __getitem__(self, index):
        return super().__getitem__(index)

    def __getitems__(self, indices):
        self.calls += 1
        return [index + (self.draw() if index in self.at else 0.0) for index in indices]


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(d, range(13, -1, -1)), lambda d: Mixture([d], [1], 14)])
def test_getitems_reads_every_batch_and_nothing_is_read_twice(wrap):
    dataset = Batched()
    assert_same(two_epochs(wrap(dataset), 3), list(as_released(wrap(Batched()), 3)))
    assert (dataset.calls, dataset.reads) == (10, 0)


@pytest.mark.parametrize("at", [(), range(14)], ids=["no draws", "draws"])
@pytest.mark.parametrize(
    "join",
    [
        lambda plain, batched: Mixture([batched, plain], [5, 1], 30),
        lambda plain, batched: Mixture([InPlace(), Mixture([plain, batched], [1, 1], 14)], [7, 1], 15),
        lambda plain, batched: StackDataset(plain, batched),
        lambda plain, batched: Subset(StackDataset(x=batched, y=plain), range(13, -1, -1)),
        lambda plain, batched: StackDataset(Subset(ConcatDataset([InPlace(), plain]), range(7, 21)), batched),
    ],
)
def test_each_source_of_a_container_is_read_once_in_its_own_way(join, at):
    batched = Batched()
    assert_same(two_epochs(join(InPlace(at), batched), 3), list(as_released(join(InPlace(at), Batched()), 3)))
    assert batched.calls and not batched.reads


def test_a_mixture_serves_a_dataloader_in_batches():
    mixture = Mixture([batched := Batched(), range(20, 30)], [1, 1], 12)
    found = torch.cat(list(DataLoader(mixture, 4))).tolist()
    assert (batched.calls, batched.reads) == (3, 0) and found == list(mixture)


@pytest.mark.parametrize("kind", ["custom", "arrow", "pandas", "polars"])
def test_a_format_that_works_on_the_whole_batch_is_read_by_sample(kind):
    dataset = Batched()
    dataset.format = {"type": kind}
    two_epochs(Mixture([dataset], [1], 14), 3)
    assert (dataset.calls, dataset.reads) == (0, 28)


class Collating(Sometimes):
    def __getitems__(self, indices):
        return torch.tensor(indices)


class Failing(Sometimes):
    def __getitems__(self, indices):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Batched(at=[0]), "draws random numbers"),
        (lambda: Batched(at=[10]), "draws random numbers"),
        (Collating, "does not return a list"),
        (Failing, "raised NotImplementedError"),
    ],
)
@pytest.mark.parametrize("remedied", [False, True])
def test_getitems_that_cannot_serve_gives_way_with_a_warning_whose_remedy_works(make, cause, remedied):
    dataset = make()
    if remedied:
        dataset.__getitems__ = None
        dataset.at = range(14) if dataset.at else ()
    with warnings.catch_warnings(record=True, action="always") as said:
        found = two_epochs(dataset, 3)
    assert [cause in str(each.message) for each in said] == [True] * (not remedied)
    assert not remedied or dataset.reads == 28
    assert_same(found, list(as_released(dataset, 3)))


class Overriding(Batched):
    def __getitem__(self, index):
        return super().__getitem__(index) * (1 + (index > 9))


class Wrapping:
    def __init__(self):
        self.inner = Batched()

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return self.inner[index] * (1 + (index > 9))

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("make", [Overriding, Wrapping, lambda: Subset(Wrapping(), range(14))])
def test_getitems_never_bypasses_a_transform(make):
    assert_same(two_epochs(make(), 3), list(as_released(make(), 3)))


def test_a_subsets_odd_indices_mean_what_they_mean_to_the_tensors():
    whole = TensorDataset(torch.arange(12).reshape(6, 2))
    for indices in ((torch.arange(6) > 1).nonzero(), [True, True], [[0, 1], [4, 2]], np.arange(5)):
        for dataset in (Subset(whole, indices), Subset(Subset(whole, range(6)), [[0, 1], [4, 2]])):
            assert_same(two_epochs(dataset, 3), list(as_released(dataset, 3)))
    with pytest.raises(IndexError):
        list(Loader(Subset(whole, [0.5, 1.5]), 2))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tensor_dataset_is_indexed_once_a_batch_with_the_same_result(workers, monkeypatch):
    images = torch.randn(9, 3, 2, 2).to(memory_format=torch.channels_last)
    whole = TensorDataset(images, torch.arange(9).to(torch.uint16), torch.rand(2, 9).T > 0.5)
    datasets = whole, Subset(Subset(whole, torch.tensor([8, 1, 5, 3, 0])), [-1, 0, 2, 3, 1])
    expected = [list(as_released(dataset, 4, epochs=1)) for dataset in datasets]
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *_: pytest.fail("a sample was read alone"))
    for dataset, batches in zip(datasets, expected, strict=True):
        found = list(Loader(dataset, 4, num_workers=workers))
        assert_same(found, batches)
        assert type(found[0]) is list and all(tensor.is_contiguous() for tensor in found[0])


def test_a_tensor_datasets_subclass_and_collate_function_are_still_called():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    assert next(iter(Loader(Doubled(torch.arange(3)), 3))).tolist() == [0, 2, 4]
    assert list(Loader(TensorDataset(torch.arange(3)), 2, collate_fn=len)) == [2, 1]


def test_a_captured_state_is_current_whichever_generator_drew_last():
    kinds = random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.rand(()).item()
    for first, second in itertools.product(kinds, repeat=2):
        first()
        draws.capture(torch.device("cpu"))
        second()
        captured = draws.capture(torch.device("cpu"))
        expected = [draw() for draw in kinds]
        randomness.restore(captured)
        assert [draw() for draw in kinds] == expected
