"""The host's collectives when a rank stays away, and ignite's view of the ranks in a SLURM job."""

import os
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import ignite.distributed as idist
import pytest
from ignite.distributed.comp_models import _SerialModel

from camshaft import Loader
from camshaft.distributed.collectives import add_up, start_adding_up
from camshaft.distributed.launch import launch
from camshaft.distributed.network import environment_with
from camshaft.handlers import Checkpoint, GradientSync
from camshaft.storage.errors import CheckpointError
from tests.distributed.harness import case, rank, world
from tests.support import token_engine, token_samples


def trained(*handlers, **options):
    return token_engine(GradientSync(**options), *handlers)[0].run(Loader(token_samples(8), 2))


def wait_for(mark):
    while not Path(mark).exists():
        time.sleep(0.01)


@case(2, srun="0", salloc=None)
def slurms_local_id_does_not_replace_torchruns_local_rank(local_id):
    with (
        environment_with({"SLURM_JOB_ID": "1", "SLURM_LOCALID": local_id}),
        mock.patch.multiple(idist.utils, _model=_SerialModel(), _need_to_sync=True),  # as before any run
    ):
        trained()
        assert idist.get_local_rank() == launch().local_rank == int(os.environ["LOCAL_RANK"]) == rank()
        assert idist.get_nproc_per_node() == 2 and os.environ["SLURM_JOB_ID"] == "1"


@case(2, 3)
def a_sum_that_nobody_waits_for_holds_up_no_later_one():
    layout = trained().layout
    if rank():
        wait_for("dropped")
    start_adding_up(layout, [1.0])
    Path("dropped").touch()
    assert add_up(layout, [2.0]) == [2.0 * world()]


@case(2, 3)
def a_save_that_one_rank_calls_alone_is_an_error():
    checkpoint = Checkpoint("run")
    layout = trained(checkpoint, timeout=1799).layout  # groups of its own, since the timeout closes one for good
    if rank() == 1:
        with (
            mock.patch("camshaft.handlers.checkpoint.handler._WAIT_FOR_OTHER_RANKS", timedelta(seconds=0.1)),
            pytest.raises(CheckpointError, match="Not every rank called save"),
        ):
            checkpoint.save()
    assert add_up(layout, [1.0]) == [world()]
