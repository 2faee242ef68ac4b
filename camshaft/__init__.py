"""A PyTorch training engine: a loop that emits events, and a handler for each feature."""

from camshaft.auto.hardware import DeviceConfig, TrainerStrategy
from camshaft.auto.trainer import AutoTrainer, auto_trainer
from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase
from camshaft.core.every import Every
from camshaft.core.handler import Handler, on
from camshaft.core.loss import Loss
from camshaft.core.prepare import adopt
from camshaft.core.state import State
from camshaft.core.step import TrainStep
from camshaft.data.loader import Loader
from camshaft.storage.errors import CheckpointError
from camshaft.storage.weights import load_model

__all__ = [
    "AutoTrainer",
    "CheckpointError",
    "DeviceConfig",
    "Engine",
    "Events",
    "Every",
    "Handler",
    "Loader",
    "Loss",
    "Phase",
    "State",
    "TrainStep",
    "TrainerStrategy",
    "adopt",
    "auto_trainer",
    "load_model",
    "on",
]
