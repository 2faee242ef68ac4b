"""The job of tests/slurm/check.py. In a batch job's first attempt it is slow, so that SLURM's warning interrupts it."""

import json
import os
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from camshaft import Events, Every, Loader
from camshaft.distributed.launch import launch
from camshaft.handlers import Checkpoint, GracefulStop, GradientSync, Seed, WarmupCosine
from tests.support import Augmented, token_engine, token_samples, weights

if __name__ == "__main__":
    handlers = GradientSync(), Seed(0), WarmupCosine(), Checkpoint("run", Every(steps=1000)), GracefulStop()
    engine, model = token_engine(*handlers, dropout=0.2, optimizer=torch.optim.AdamW)
    started_at = []
    engine.add_event_handler(Events.STEP_STARTED, lambda: started_at.append(engine.state.step))
    if os.environ.get("ENVIRONMENT") == "BATCH" and not os.environ.get("SLURM_RESTART_COUNT"):
        engine.add_event_handler(Events.STEP_STARTED, lambda: time.sleep(1))
        engine.add_event_handler(Events.STEP_STARTED(once=3), lambda: Path("training").touch())
    engine.run(Loader(Augmented(token_samples(203)), 2, shuffle=True), max_steps=200)
    place = launch()
    facts = {**place._asdict(), "variable": os.environ["LOCAL_RANK"], "first_step": started_at[0]}
    Path(f"rank_{place.rank}.json").write_text(json.dumps(facts))
    if place.rank == 0:
        save_file(weights(model), "result.safetensors")
