"""Importing torchvision, and timm through it, beside a CPU build of torch.

PyPI's torchvision is built for CUDA, so its compiled operators may not load, and its import then
fails. The Makefile therefore keeps it in a folder of its own, where other tests never meet it.
"""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(sys.prefix, "vision")))

try:
    import torchvision
except RuntimeError:
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
        del sys.modules[name]
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import torchvision

import timm

__all__ = ["timm", "torchvision"]
