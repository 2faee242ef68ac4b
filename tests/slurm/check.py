"""Runs the batch scripts of docs/clusters.md as they stand, on the cluster that tests/slurm/run.sh has started."""

import contextlib
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).parent
BY_SRUN, BY_TORCHRUN = re.findall(r"^```sh\n(.*?)^```", (HERE.parents[1] / "docs/clusters.md").read_text(), re.S | re.M)


def output_of(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout.strip()


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", output_of("scontrol", "show", "job", job))[1]


def wait_for(job, condition):
    deadline = time.monotonic() + 900
    while not condition():
        state = field(job, "JobState")
        assert time.monotonic() < deadline and state not in ("FAILED", "TIMEOUT"), f"{state}: see {Path.cwd()}"
        time.sleep(2)


@contextlib.contextmanager
def own_folder(name):
    Path(name).mkdir()
    shutil.copy(HERE / "train.py", name)
    with contextlib.chdir(name):
        yield


def result(ranks_a_node):
    """The weights, and the step at which the last attempt began."""
    ranks = [json.loads(Path(f"rank_{rank}.json").read_text()) for rank in range(4)]
    for rank, facts in enumerate(ranks):
        assert (facts["world_size"], facts["local_size"]) == (4, ranks_a_node), facts
        assert facts["local_rank"] == int(facts["variable"]) == rank % ranks_a_node, facts
    [first_step] = {facts["first_step"] for facts in ranks}
    return Path("result.safetensors").read_bytes(), first_step


def requeued(script, *options):
    Path("job.sh").write_text(script)
    job = output_of("sbatch", "--parsable", "--gpus-per-node=2", *options, "job.sh")
    wait_for(job, Path("training").exists)
    minutes = int(field(job, "RunTime").split(":")[1])
    output_of("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes + 5}")  # the warning is now due
    wait_for(job, lambda: field(job, "Restarts") == "1")
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=240")  # or the next attempt would be warned at once
    wait_for(job, lambda: field(job, "JobState") == "COMPLETED")
    assert (field(job, "Restarts"), field(job, "ExitCode")) == ("1", "0:0")
    return result(ranks_a_node=2)


def main():
    with own_folder("straight"):
        output_of("salloc", "torchrun", "--master-addr=127.0.0.1", "--nproc-per-node=4", "train.py")
        expected, first_step = result(ranks_a_node=4)
    assert first_step == 0
    print("salloc torchrun: trained without a stop", flush=True)
    for name, script, options in (("python", BY_SRUN, ["--ntasks-per-node=2"]), ("torchrun", BY_TORCHRUN, [])):
        with own_folder(name):
            weights, first_step = requeued(script, *options)
        assert first_step > 0 and weights == expected
        print(f"srun {name}: warned, requeued, resumed at step {first_step}, and ended on the same bits", flush=True)
    with own_folder("alone"):
        program = "from camshaft.kit import launch; assert launch().world_size == 1"
        output_of("sbatch", "--wait", "--ntasks=4", f"--wrap=python -c '{program}'")
    print("A batch script without srun is one process.")


if __name__ == "__main__":
    main()
