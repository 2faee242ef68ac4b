import pytest
import torch

from camshaft import State
from camshaft.kit import average_over_ranks, copy_from_first_rank

COLLECTIVES = [average_over_ranks, lambda tensors: copy_from_first_rank(State().layout, tensors)]


@pytest.mark.parametrize("collective", COLLECTIVES, ids=["average", "copy"])
def test_a_collective_does_nothing_in_a_single_process(collective):
    values = torch.tensor([0.25, 0.75])
    collective([values])
    assert values.tolist() == [0.25, 0.75]
    assert not torch.distributed.is_initialized()


def test_a_rank_that_has_not_joined_its_job_is_not_taken_to_be_alone(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="process group has not been initialized"):
        average_over_ranks([torch.ones(2)])
