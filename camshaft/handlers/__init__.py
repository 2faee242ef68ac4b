"""One feature a file. Each can be attached alone, and none knows another."""

from camshaft.handlers.accumulate import Accumulate
from camshaft.handlers.checkpoint import Checkpoint
from camshaft.handlers.clip_gradients import ClipGradients
from camshaft.handlers.compile import Compile
from camshaft.handlers.detect_anomaly import DetectAnomaly
from camshaft.handlers.early_stopping import EarlyStopping
from camshaft.handlers.ema import EMA
from camshaft.handlers.ensemble_gather import EnsembleGather
from camshaft.handlers.event_bus import EventBus
from camshaft.handlers.graceful_stop import GracefulStop
from camshaft.handlers.gradient_sync import GradientSync
from camshaft.handlers.guard_non_finite import GuardNonFinite
from camshaft.handlers.mixed_precision import MixedPrecision
from camshaft.handlers.profile import Profile
from camshaft.handlers.schedule import Schedule
from camshaft.handlers.seed import Seed
from camshaft.handlers.shard import Shard
from camshaft.handlers.tensor_parallel import TensorParallel
from camshaft.handlers.throughput import Throughput
from camshaft.handlers.to_device import ToDevice
from camshaft.handlers.validate import Validate, ValidationSet
from camshaft.handlers.warmup_cosine import WarmupCosine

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
    "GradientSync",
    "GuardNonFinite",
    "MixedPrecision",
    "Profile",
    "Schedule",
    "Seed",
    "Shard",
    "TensorParallel",
    "Throughput",
    "ToDevice",
    "Validate",
    "ValidationSet",
    "WarmupCosine",
]
