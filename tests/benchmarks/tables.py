"""The list of benchmarks, and their tables in the docs."""

import platform
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/performance.md"
HEADING = "| Work | Median | Quartiles | Target | |\n|---|---|---|---|---|"

#: Each benchmark's module.
MODULES = {
    **dict.fromkeys(["small_step", "logging_cost", "counting_cost"], "small_step"),
    "language_step": "language_step",
    "other_trainers": "other_trainers",
    **dict.fromkeys(["two_ranks", "rank_memory"], "ranks"),
    **dict.fromkeys(["guard_cost", "guard_on_ranks", "gradient_stats_cost"], "guards"),
    "watchdog_cost": "watchdog",
    **dict.fromkeys(["rollback_cost", "rollback_heals"], "rollback"),
    "whole_job": "whole_job",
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
    "device_step": "device_step",
    "kills": "kills",
    "sharded_kills": "sharded_kills",
}
#: These have no table, and run only when they are named.
ON_REQUEST = ("device_step", "kills", "sharded_kills")
#: These need the Shakespeare text in BENCH_TEXT.
ON_THE_TEXT = ("whole_job", "rollback_heals", "padded_tokens", "against_trainer")


def place_of(name):
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->\n)", re.DOTALL)


def processor():
    """Ratios differ between processors, so each table names its own."""
    about = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", about.read_text()) if about.exists() else None
    return found[1].replace("(R)", "").replace(" Processor", "") if found else platform.machine()


def write(name, rows, page=PAGE):
    table = "\n".join(["", HEADING.replace("Work", f"Work, on {processor()}"), *map(str, rows), "", ""])
    text, places = place_of(name).subn(lambda match: table, page.read_text(encoding="utf-8"), count=1)
    assert places, f"{page} has no place for {name}"
    page.write_text(text, encoding="utf-8")
