"""A PyTorch training engine: a loop that emits events, and a handler for each feature."""

from camshaft.compat.adopt import adopt
from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase
from camshaft.core.state import State
from camshaft.core.step import Step
from camshaft.data.loader import Loader
from camshaft.data.mixture import Mixture
from camshaft.kit.every import Every
from camshaft.kit.handler import Handler, on
from camshaft.losses.loss import Loss
from camshaft.steps.alternate import Alternate
from camshaft.steps.train_step import TrainStep
from camshaft.storage.errors import CheckpointError
from camshaft.storage.weights import load_model

# isort: split
# These come last, since they use the handlers, and the handlers import the names above from here.
from camshaft.auto.hardware import DeviceConfig, TrainerStrategy
from camshaft.auto.trainer import AutoTrainer, auto_trainer
from camshaft.inference.evaluation import evaluate
from camshaft.inference.prediction import predict

__all__ = [
    "Alternate",
    "AutoTrainer",
    "CheckpointError",
    "DeviceConfig",
    "Engine",
    "Events",
    "Every",
    "Handler",
    "Loader",
    "Loss",
    "Mixture",
    "Phase",
    "State",
    "Step",
    "TrainStep",
    "TrainerStrategy",
    "adopt",
    "auto_trainer",
    "evaluate",
    "load_model",
    "on",
    "predict",
]
