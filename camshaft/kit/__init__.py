"""What authors of handlers and steps need beyond `Handler`, `Step`, `Events` and `State`.

The built-in handlers reach the engine through these names alone.
"""

from camshaft.common.buffers import preserved_buffers
from camshaft.common.models import is_distributed, named_parameters, unwrapped
from camshaft.common.notices import notify, one_warning, printable, warn
from camshaft.common.numbers import plain_numbers
from camshaft.common.optimizers import needs_closure, set_rate
from camshaft.common.options import check_choice, check_flags, check_integer, check_positive, suggest
from camshaft.common.paths import local_path
from camshaft.common.progress import note_progress, noted_progress
from camshaft.common.settings import plain_settings
from camshaft.common.versions import versions
from camshaft.compat.listeners import Listener
from camshaft.core.needs import Claim
from camshaft.core.passes import Passes, Scored
from camshaft.data.batches import batch_size, fingerprint, map_leaves, map_tensors, move, tensors_in
from camshaft.data.randomness import derive_seed, preserved_randomness, random_state, seed_all
from camshaft.distributed.collectives import average_over_ranks, copy_from_first_rank, gather_json
from camshaft.distributed.devices import has_bf16, resolve_device
from camshaft.distributed.launch import launch
from camshaft.distributed.shards import local_part, shard_like
from camshaft.kit.attachment import Attachment, rate_claims
from camshaft.kit.evaluation import check_validation_data, scored_batches, validating
from camshaft.kit.every import check_when
from camshaft.kit.handler import same_on_all_ranks
from camshaft.kit.replay import Replay
from camshaft.kit.run import Progress, Run, run_of
from camshaft.kit.score import Score, Scores
from camshaft.losses.counting import call_and_count
from camshaft.losses.loss import check_loss_function
from camshaft.losses.means import Means

__all__ = [
    "Attachment",
    "Claim",
    "Listener",
    "Means",
    "Passes",
    "Progress",
    "Replay",
    "Run",
    "Score",
    "Scored",
    "Scores",
    "average_over_ranks",
    "batch_size",
    "call_and_count",
    "check_choice",
    "check_flags",
    "check_integer",
    "check_loss_function",
    "check_positive",
    "check_validation_data",
    "check_when",
    "copy_from_first_rank",
    "derive_seed",
    "fingerprint",
    "gather_json",
    "has_bf16",
    "is_distributed",
    "launch",
    "local_part",
    "local_path",
    "map_leaves",
    "map_tensors",
    "move",
    "named_parameters",
    "needs_closure",
    "note_progress",
    "noted_progress",
    "notify",
    "one_warning",
    "plain_numbers",
    "plain_settings",
    "preserved_buffers",
    "preserved_randomness",
    "printable",
    "random_state",
    "rate_claims",
    "resolve_device",
    "run_of",
    "same_on_all_ranks",
    "scored_batches",
    "seed_all",
    "set_rate",
    "shard_like",
    "suggest",
    "tensors_in",
    "unwrapped",
    "validating",
    "versions",
    "warn",
]
