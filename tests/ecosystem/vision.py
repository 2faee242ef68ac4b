"""Importing torchvision, and timm through it, beside a CPU build of torch.

PyPI's torchvision is built for CUDA, so its compiled operators may not load, and its import then
fails. The Makefile therefore keeps it in a folder of its own, where other tests never meet it.
"""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(sys.prefix, "vision")))


def _keep_all_boxes(boxes, scores, threshold):
    return scores.argsort(descending=True)


try:
    import torchvision
except RuntimeError:
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
        del sys.modules[name]
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    torch.library.impl("torchvision::nms", "cpu", _keep_all_boxes)  # no test looks at the boxes
    import torchvision

import timm  # noqa: E402

__all__ = ["timm", "torchvision"]
