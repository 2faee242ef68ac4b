import pickle
import random

import numpy as np
import pytest
import torch

from camshaft import Events, Loader
from camshaft.handlers import Checkpoint, Validate
from tests.support import record, weight_engine


class Noisy:
    def __init__(self, size=11):
        self.size, self.reads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()]), 0.0


def two_epochs(batch_size=3, **options):
    loader = Loader(Noisy(), batch_size, shuffle=True, **options)
    return torch.stack([torch.cat([inputs for inputs, _ in loader]) for _ in range(2)])


@pytest.mark.parametrize(
    "options", [{"batch_size": 4}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}]
)
def test_samples_and_augmentation_are_the_same_however_they_are_loaded(options):
    expected = two_epochs()
    torch.manual_seed(99)
    assert torch.equal(two_epochs(**options), expected)


def test_the_order_and_the_noise_change_with_the_epoch_and_the_seed():
    first, second = two_epochs()
    assert sorted(first[:, 0]) == list(range(11)) and len(torch.cat([first, second])[:, 1:].unique()) == 66
    assert not torch.equal(first[:, 0], second[:, 0]) and not torch.equal(first[:, 0], two_epochs(seed=1)[0, :, 0])


def test_it_leaves_the_global_generators_alone():
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    two_epochs()
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), np.random.get_state()[1].tolist())


def test_it_resumes_with_no_replay_even_with_another_batch_size():
    seen = []
    for batch_size, limit in ((3, {"max_steps": 2}), (2, {"max_epochs": 1})):
        engine, dataset = weight_engine(Checkpoint("run"))[0], Noisy()
        batches = record(engine, Events.ITERATION_STARTED, lambda state: state.batch[0])
        engine.run(Loader(dataset, batch_size, shuffle=True), **limit)
        seen += batches
    assert dataset.reads == 5 and torch.equal(torch.cat(seen), two_epochs()[0])


def test_it_can_be_pickled_for_another_process_after_it_has_been_read():
    loader = Loader(Noisy(), 11, shuffle=True)
    next(iter(loader))
    ((inputs, _),) = pickle.loads(pickle.dumps(loader))
    assert torch.equal(inputs, two_epochs()[1])


def test_drop_last_and_collate_fn():
    loader = Loader(range(5), 2, drop_last=True, collate_fn=tuple)
    assert len(loader) == 2 and list(loader) == [(0, 1), (2, 3)]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((iter([]), 1), {}, "DataLoader for a stream"),
        (([1], 0), {}, "batch_size"),
        (([1], 1), {"sampler": []}, "no sampler"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(*arguments, **options)


def test_the_engine_follows_an_epoch_that_the_user_chose():
    loader, (engine, _) = Loader(Noisy(), 11, shuffle=True), weight_engine()
    loader.set_epoch(1)
    assert torch.equal(engine.run(loader).batch[0], two_epochs()[1])
    assert torch.equal(engine.run(loader).batch[0], two_epochs()[0])


@pytest.mark.parametrize("workers", [0, 1])
def test_synthesised_validation_samples_are_not_the_trainings_and_are_the_same_each_time(workers):
    class Synthesised(list):
        def __getitem__(self, index):
            return torch.rand(()), 0.0

    engine, _ = weight_engine(Validate(Loader(Synthesised(range(8)), 8, num_workers=workers)))
    trained, validated = (
        record(engine, event, lambda state: set(state.batch[0].tolist()))
        for event in (Events.FORWARD_STARTED, Events.VALIDATION_FORWARD_STARTED)
    )
    engine.run(Loader(Synthesised(range(8)), 8), max_epochs=2)
    assert validated[0] == validated[1] and not validated[0] & (trained[0] | trained[1])
    assert trained[0] == set(next(iter(Loader(Synthesised(range(8)), 8)))[0].tolist())
