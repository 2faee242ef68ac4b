"""The sender's entry point: `python -P launch.py SEGMENT PARENT_PID`."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType


def main() -> None:
    with suppress(OSError):
        os.nice(10)
    # These packages import torch, which takes seconds and hundreds of megabytes. Empty stand-ins let
    # the modules inside them be imported as usual.
    root = Path(__file__).parents[3]
    for name in ("camshaft", "camshaft.core", "camshaft.sinks"):
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(root.joinpath(*name.split(".")))]

    from camshaft.sinks.delivery.lifeline import Lifeline

    lifeline = Lifeline(parent=int(sys.argv[2]))
    # By default, each batch's objects would set off collections that walk all of mlflow.
    gc.set_threshold(100_000)
    try:
        with lifeline.working_on("starting", seconds=300):
            from camshaft.sinks.delivery.sender import Sender
        gc.freeze()
        Sender(Path(sys.argv[1]), os.environ["MLFLOW_TRACKING_URI"], lifeline).run()
    except Exception as error:
        lifeline.say(f"Sending to MLflow has stopped, and the spool is kept. {type(error).__name__}: {error}")
        os._exit(1)
    os._exit(0)  # unloading mlflow takes most of a second, while the user waits


if __name__ == "__main__":
    main()
