"""python -m tests.benchmarks [--device cuda] [NAME ...]"""

import argparse
import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("MLFLOW_TRACKING_URI", None)
ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]

MODULES = {
    **dict.fromkeys(["small_step", "logging_cost", "counting_cost"], "small_step"),
    "language_step": "language_step",
    "guard_cost": "guards",
    "device_step": "device_step",
    **dict.fromkeys(["two_ranks", "rank_memory"], "ranks"),
    **dict.fromkeys(["save_stall", "save_growth", "loader_resume"], "saving"),
    "inference_cost": "inference",
    "sender_waits": "sending",
    **dict.fromkeys(["many_terms", "many_tensors_saved", "many_tensors_sharded"], "many"),
    **dict.fromkeys(["loader_speed", "billion_samples", "padded_tokens"], "data"),
    "against_trainer": "fine_tuning",
    "crps_speed": "scores",
    **dict.fromkeys(["long_run", "start_up"], "growth"),
    "start_memory": "large",
    "adapter_size": "adapters",
    "memory_estimate": "estimates",
    "watchdog_cost": "watchdog",
    **dict.fromkeys(["rollback_cost", "rollback_heals"], "rollback"),
    "kills": "kills",
    "sharded_kills": "sharded_kills",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODULES)}; by default, all")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
if unknown := set(args.names) - set(MODULES):
    parser.error(f"there is no benchmark {unknown.pop()!r}")
print("| Work | Median | Quartiles | Target | |\n|---|---|---|---|---|")
for name in args.names or MODULES:
    benchmark = getattr(importlib.import_module(f"tests.benchmarks.{MODULES[name]}"), name)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for row in benchmark(args.device):
            print(row, flush=True)
