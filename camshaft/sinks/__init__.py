"""Where the bus's messages go."""

from camshaft.sinks.base import Message, Sink
from camshaft.sinks.console import ConsoleSink
from camshaft.sinks.jsonl import JsonlSink
from camshaft.sinks.memory import MemorySink
from camshaft.sinks.mlflow import MLflowSink
from camshaft.sinks.tensorboard import TensorBoardSink
from camshaft.sinks.wandb import WandbSink

__all__ = ["ConsoleSink", "JsonlSink", "MLflowSink", "MemorySink", "Message", "Sink", "TensorBoardSink", "WandbSink"]
