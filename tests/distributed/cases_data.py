"""Resuming data of which one rank has less than the other."""

import torch
from torch.utils.data import DataLoader

from camshaft.handlers import GradientSync
from tests.data.resumed import train
from tests.distributed.harness import case, rank
from tests.support import assert_same


def own_numbers():
    return [float(number) for number in range(rank(), (8, 4)[rank()])]


def with_a_generator():
    return DataLoader(own_numbers(), 2, shuffle=True, generator=torch.Generator().manual_seed(rank()))


class CountsItsPasses:
    def __init__(self):
        self.passes, self.place = 0, 0

    def __iter__(self):
        while self.place < len(own_numbers()):
            self.place += 2
            yield [self.passes + number for number in own_numbers()[self.place - 2 : self.place]]
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@case(2, generator=with_a_generator, stateful=CountsItsPasses)
def a_resume_while_a_rank_fills_does_not_move_its_data(data):
    def run(folder, **options):
        return train(data, folder, GradientSync(timeout=60), epochs=2, **options)[0].model

    whole = run("whole")
    for stop in (2, 3):
        run(f"run{stop}", stop=stop)
        assert_same(run(f"run{stop}"), whole)
