"""python -m tests.benchmarks [--device cuda] [NAME ...]

On a CPU, it also writes the tables of docs/performance.md.
"""

import argparse
import contextlib
import importlib
import os
import sys
import tempfile
import traceback
from pathlib import Path

from tests.benchmarks import tables

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("MLFLOW_TRACKING_URI", None)
ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*sys.path[:2], os.environ.get("PYTHONPATH")]))  # for ranks


def run(name):
    benchmark, rows = getattr(importlib.import_module(f"tests.benchmarks.{tables.MODULES[name]}"), name), []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for row in benchmark(args.device):
            print(row, flush=True)
            rows.append(row)
    if args.device == "cpu" and name not in tables.ON_REQUEST and not args.print_only:
        tables.write(name, rows)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(tables.MODULES)}; by default, all that have a table")
parser.add_argument("--device", default="cpu")
parser.add_argument("--print-only", action="store_true", help="leave the docs as they are")
args = parser.parse_args()
if unknown := set(args.names) - set(tables.MODULES):
    parser.error(f"there is no benchmark {unknown.pop()!r}")
if "BENCH_TEXT" in os.environ:
    os.environ["BENCH_TEXT"] = os.path.abspath(os.environ["BENCH_TEXT"])
print(tables.HEADING)
failed = []
for name in args.names or [name for name in tables.MODULES if name not in tables.ON_REQUEST]:
    if name in tables.ON_THE_TEXT and "BENCH_TEXT" not in os.environ:
        print(f"{name} is left out, since BENCH_TEXT names no text.", file=sys.stderr)
        continue
    try:
        run(name)
    except Exception:  # the others take too long to be lost with it
        traceback.print_exc()
        failed.append(name)
sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)
