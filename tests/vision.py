"""Imports the packages whose models the tests fuse."""

import pytest
import torch


def package(name):
    """`torchvision` or `timm`, or the test is skipped."""
    try:
        pytest.importorskip("torchvision")
    except RuntimeError:
        # PyPI's torchvision cannot load its extension beside a CPU build of torch, and then fails
        # to describe two of the extension's operators. No model that we test calls them.
        for operator in ("nms", "qnms"):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{operator}", schema)
    return pytest.importorskip(name)
