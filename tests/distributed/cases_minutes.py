"""`Every(minutes=...)` on ranks whose clocks disagree."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from camshaft import Events, Every, Loader
from camshaft.handlers import Checkpoint, Validate
from tests.distributed.cases_updates import FLAT, SAMPLES
from tests.distributed.harness import case, rank
from tests.support import record, token_engine


@case(2, ddp=FLAT["ddp"], shard=FLAT["shard"])
def all_ranks_fire_at_the_same_steps(strategy):
    when, seconds = Every(minutes=1), [1000.0 * rank()]
    engine, _ = token_engine(*strategy(), Validate(Loader(SAMPLES, 8), when), Checkpoint("run", when))
    engine.add_event_handler(Events.ITERATION_STARTED, lambda: seconds.append((5, 45)[rank()]))
    steps = record(engine, Events.VALIDATION_COMPLETED)
    with patch("camshaft.common.clock.time", SimpleNamespace(monotonic=lambda: sum(seconds))):
        engine.run(Loader(SAMPLES, 2), max_steps=9)
    assert steps == [3, 5, 8, 9]
    assert [int(path.name[5:]) for path in sorted(Path("run").glob("step_*"))] == steps
