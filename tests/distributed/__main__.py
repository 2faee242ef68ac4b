import sys

from tests.distributed.harness import run_cases

run_cases(*sys.argv[1:])
