"""One feature a file or folder. Each can be attached alone, and none knows another.

They are written as a user would write them, so a copy of any of them works from another package.
"""

from .accumulate import Accumulate
from .checkpoint.handler import Checkpoint
from .clip_gradients import ClipGradients
from .compile import Compile
from .detect_anomaly import DetectAnomaly
from .early_stopping import EarlyStopping
from .ema import EMA
from .ensemble_gather import EnsembleGather
from .event_bus.handler import EventBus
from .graceful_stop.handler import GracefulStop
from .gradient_stats import GradientStats
from .guard_non_finite.handler import GuardNonFinite
from .materialize.handler import Materialize
from .mixed_precision import MixedPrecision
from .profile import Profile
from .ranks.gradient_sync import GradientSync
from .ranks.shard import Shard
from .ranks.tensor_parallel import TensorParallel
from .recompute import Recompute
from .rollback.handler import Rollback
from .schedule.handler import Schedule
from .seed import Seed
from .throughput import Throughput
from .to_device.handler import ToDevice
from .validate.handler import Validate, ValidationSet
from .validate.train_metrics import TrainMetrics
from .warmup_cosine import WarmupCosine
from .watchdog.handler import Watchdog

__all__ = [
    "EMA",
    "Accumulate",
    "Checkpoint",
    "ClipGradients",
    "Compile",
    "DetectAnomaly",
    "EarlyStopping",
    "EnsembleGather",
    "EventBus",
    "GracefulStop",
    "GradientStats",
    "GradientSync",
    "GuardNonFinite",
    "Materialize",
    "MixedPrecision",
    "Profile",
    "Recompute",
    "Rollback",
    "Schedule",
    "Seed",
    "Shard",
    "TensorParallel",
    "Throughput",
    "ToDevice",
    "TrainMetrics",
    "Validate",
    "ValidationSet",
    "WarmupCosine",
    "Watchdog",
]
