"""The messages that the bus sends, for feeding sinks by hand."""

import uuid

from camshaft.sinks import Message


def new_id():
    return uuid.uuid4().hex


def started(run_id, step=0, **values):
    defaults = {"resumed": False, "rewound_from": None, "total_steps": None, "params": {}, "tags": {}}
    return Message("run_started", step, {"run_id": run_id, **defaults, "description": "", **values})


def steps(first, last, offset=0.0):
    return [
        Message("training_step", step, {"epoch": 1, "train/loss": 1 / step + offset}) for step in range(first, last + 1)
    ]


def ended(step, status="FINISHED", reason="reached max_steps", urgent=False):
    return Message("run_ended", step, {"status": status, "reason": reason, "urgent": urgent})


def feed(sink, *messages):
    for message in messages:
        sink.receive(message)


def figure():
    from matplotlib.figure import Figure

    drawing = Figure(figsize=(1, 1))
    drawing.add_subplot().plot([0, 1])
    return drawing
