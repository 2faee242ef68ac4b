import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

from camshaft import Loader
from camshaft.data.reader import BatchReader
from camshaft.handlers import WarmupCosine
from tests.data.resumed import assert_resumes, samples_in, train
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")

NUMBERS = [float(number) for number in range(12)]


class Buffered:
    """Its state has the place in the source, and not the samples that wait in the buffer."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        buffer = []
        while buffer or self.place < 12:
            while len(buffer) < 4 and self.place < 12:
                buffer.append(NUMBERS[self.place])
                self.place += 1
            yield [buffer.pop(random.randrange(len(buffer))) for _ in range(2)]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def test_a_state_that_lacks_its_buffer_is_made_up_for():
    assert_resumes(Buffered, (1, 5, 6, 8), epochs=2)


def test_a_length_that_the_resumed_data_misses_is_explained():
    class Sized(Buffered):
        def __len__(self):
            return 6

    train(Sized, "run", stop=1)
    with pytest.raises(ValueError, match=r"state_dict may lack.*leave_out=\['data'\]"):
        train(Sized, "run")
    assert samples_in(train(Sized, "run", epochs=1, leave_out=["data"])[1]) == NUMBERS


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().random((4, 2)).tolist())


class UnseededWithState(Unseeded):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("data", [Unseeded, UnseededWithState])
def test_other_batches_are_noticed_though_they_hold_no_tensor(data):
    train(data, "run", stop=1)
    with pytest.warns(UserWarning, match="will not equal.*state that nothing saves.*may be skipped"):
        train(data, "run")


class Overstated(IterableDataset):
    def __len__(self):
        return 20

    def __iter__(self):
        return iter(NUMBERS)


def estimated():
    return DataLoader(Overstated(), 4, num_workers=1)


class Repacked:
    lengths = (4, 2, 3)
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.lengths[self.epoch % 3]

    def __iter__(self):
        return ([number] for number in NUMBERS[: len(self)])


@pytest.mark.parametrize(("data", "step"), [(estimated, 4), (Repacked, 5)])
def test_a_schedule_keeps_its_plan_when_epochs_have_other_lengths(data, step):
    with pytest.warns(UserWarning, match="WarmupCosine was planned for"):
        assert_resumes(data, (step,), lambda: [WarmupCosine(0)], epochs=2)


def test_a_schedule_on_a_wrong_estimate_is_told_the_true_length():
    with pytest.warns(UserWarning, match="to 3 steps, but WarmupCosine was planned for 5.*total_steps"):
        train(estimated, "estimated", WarmupCosine(0), epochs=1)
    assert train(estimated, "told", WarmupCosine(0, 3), epochs=1)[0].metrics["train/lr"] == 0


def test_a_schedule_keeps_its_plan_after_an_epoch_that_was_cut_short():
    assert_resumes(lambda: Loader(NUMBERS, 4), (3,), lambda: [WarmupCosine(0)], cut_at=2)


def test_an_epoch_that_starts_again_has_its_own_order():
    def data():
        return Loader(NUMBERS, 4, shuffle=True)

    train(data, "run", stop=4)
    assert train(data, "run", leave_out=["data"])[1] == train(data, "whole")[1][3:]


class Jittered:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + self.generator.random()


class Masking:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, samples):
        return torch.tensor(samples) * torch.rand(len(samples), generator=self.generator)


def test_generators_of_joined_datasets_and_of_the_collate_function_are_restored():
    assert_resumes(lambda: DataLoader(ConcatDataset([Jittered(), Jittered()]), 4, collate_fn=Masking()), (3, 4))


def test_persistent_workers_that_draw_nothing_resume_exactly():
    def data():
        return DataLoader(NUMBERS, 4, shuffle=True, num_workers=1, persistent_workers=True)

    whole, batches = train(data, "whole")
    for stop in (3, 4):
        train(data, f"run{stop}", stop=stop)
        with pytest.warns(UserWarning, match="if the dataset draws random numbers.*persistent"):
            state, rest = train(data, f"run{stop}")
        assert rest == batches[stop:]
        assert_same(state.model, whole.model)


def test_a_loaders_dataset_resumes_once_it_draws_from_the_global_generators():
    class Global(Jittered):
        def __init__(self):
            self.generator = np.random

    train(lambda: Loader(ConcatDataset([Jittered()]), 2), "run", stop=1)
    with pytest.warns(UserWarning, match="generator of its own.*Draw from those of torch"):
        train(lambda: Loader(ConcatDataset([Jittered()]), 2), "run")
    assert_resumes(lambda: Loader(Global(), 2), (1,))


def test_batches_out_of_order_are_warned_of():
    def data():
        return DataLoader([0.0] * 6, 2, num_workers=2, in_order=False)

    train(data, "run", stop=1)
    with pytest.warns(UserWarning, match="will not equal.*in_order=False.*may be skipped"):
        train(data, "run", epochs=1)


@pytest.mark.parametrize("data", [Buffered, lambda: DataLoader(Overstated(), 4)])
def test_a_stream_from_more_ranks_may_skip_samples_unless_its_epoch_starts_again(data, monkeypatch):
    monkeypatch.delattr(Overstated, "__len__")
    position = BatchReader.position
    with monkeypatch.context() as patch:
        patch.setattr(BatchReader, "position", lambda reader: {**position(reader), "ranks": 2})
        for folder in ("run", "again"):
            train(data, folder, stop=2)
    with pytest.warns(UserWarning, match=r"ranks has changed.*may be skipped.*leave_out=\['data'\]"):
        train(data, "run", epochs=1)
    assert samples_in(train(data, "again", epochs=1, leave_out=["data"])[1]) == NUMBERS
