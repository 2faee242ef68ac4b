"""The sender's entry point: `python -P launch.py SEGMENT PARENT_PID`."""

import gc
import itertools
import os
import sys
from pathlib import Path
from types import ModuleType


def main() -> None:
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
        first = Path(sys.argv[1])
        for name in itertools.chain([first.name], iter(lifeline.next_segment, None)):
            Sender(first.with_name(name), os.environ["MLFLOW_TRACKING_URI"], lifeline).run()
            lifeline.tell("sent", name)
    except Exception as error:
        lifeline.say(f"Sending to MLflow has stopped, and the spool is kept. {type(error).__name__}: {error}")
        os._exit(1)
    os._exit(0)  # unloading mlflow takes most of a second, while the user waits


if __name__ == "__main__":
    main()
