"""What the warnings of an inexact resume advise does help."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from camshaft import Loader
from tests.data.resumed import assert_resumes, samples_in, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")

NUMBERS = [float(number) for number in range(8)]


class Noisy(Dataset):
    def __len__(self):
        return len(NUMBERS)

    def __getitem__(self, index):
        return NUMBERS[index] + torch.rand(())


@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_workers_that_are_not_persistent_or_are_a_loaders_resume_exactly(kind):
    assert_resumes(lambda: kind(Noisy(), 4, num_workers=1, persistent_workers=kind is Loader), (3,), epochs=2)


class OwnOrder:
    """Its order comes from a seed that it chooses itself."""

    def __init__(self):
        self.key, self.place = random.SystemRandom().getrandbits(64), 0

    def __iter__(self):
        order = random.Random(self.key).sample(NUMBERS, len(NUMBERS))
        while self.place < len(order):
            self.place += 2
            yield [*order[self.place - 2 : self.place], self.key % 2**20 / 2**20 - 1]
        self.place = 0


class OwnOrderWithState(OwnOrder):
    def state_dict(self):
        return {"key": str(self.key), "place": self.place}

    def load_state_dict(self, state):
        self.key, self.place = int(state["key"]), state["place"]


def numbers_in(batches):
    return [sample for sample in samples_in(batches) if sample >= 0]


def test_a_state_dict_lets_such_data_go_on():
    first = train(OwnOrderWithState, "run", stop=1, epochs=1)[1]
    assert numbers_in(first + train(OwnOrderWithState, "run", epochs=1)[1]) == NUMBERS


@pytest.mark.parametrize("data", [OwnOrder, lambda: DataLoader(NUMBERS, 2, num_workers=2, in_order=False)])
def test_leaving_out_the_data_skips_no_sample(data):
    for folder in ("warned", "again"):
        train(data, folder, stop=1, epochs=1)
    with pytest.warns(UserWarning, match=r"leave_out=\['data'\]"):
        train(data, "warned", epochs=1)
    assert numbers_in(train(data, "again", epochs=1, leave_out=["data"])[1]) == NUMBERS
