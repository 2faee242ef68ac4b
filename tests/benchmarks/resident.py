"""This process's memory, from Linux's own accounts."""

import re
from pathlib import Path

import torch


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def megabytes():
    return _status("VmRSS")


def reset_peak(device="cpu"):
    """Returns what is in use now."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device) / 1e6
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes()


def peak_megabytes(device="cpu"):
    return torch.cuda.max_memory_allocated(device) / 1e6 if torch.device(device).type == "cuda" else _status("VmHWM")
