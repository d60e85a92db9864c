"""A template whose fastest candidates misbehave."""

import ctypes
import os
import time
from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl

from nosa_tune.kernel_templates.template import Config, Cost, Template


@dataclass(frozen=True)
class PlantedConfig(Config):
    fault: Literal[
        "none",
        "abort",
        "hang",
        "wrong",
        "unwritten",
        "wrong when ragged",
        "wrong on new inputs",
        "raises",
        "out of memory",
        "stray",
        "invalid",
    ] = "none"

    def flaw(self, workload, gpu):
        return "it is invalid" if self.fault == "invalid" else None


def _first_inputs(x):
    return torch.randn(len(x), device=x.device, generator=torch.Generator(x.device).manual_seed(0))


@triton.jit
def _stray(out):
    tl.store(out + (1 << 40), 1.0)


class Planted(Template):
    name = "planted"
    config = PlantedConfig
    depends_on = ("keys",)

    def launch(self, config, x):
        out, real = torch.empty_like(x), not x.is_meta
        if config.fault == "none" and real:
            time.sleep(0.02)
        if config.fault == "abort":
            os.abort()
        if config.fault == "hang" and real:
            time.sleep(600)
        if config.fault == "raises" and real:
            raise RuntimeError("planted")
        if config.fault == "out of memory" and real:
            raise torch.OutOfMemoryError
        if config.fault == "stray" and real:
            _stray[(1,)](out) if x.is_cuda else ctypes.string_at(8)
        wrong = {
            "wrong": True,
            "wrong when ragged": len(x) % 2,
            "wrong on new inputs": real and not torch.equal(x, _first_inputs(x)),
        }
        if config.fault != "unwritten":
            torch.mul(x, 3 if wrong.get(config.fault) else 2, out=out)
        return out

    def reference(self, x):
        return x * 2

    def example(self, workload, device):
        return (torch.randn(workload.keys, device=device),)

    def cost(self, workload):
        return Cost(workload.keys, 8 * workload.keys)
