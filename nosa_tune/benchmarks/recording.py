"""Measures every config of a large space, for `replays`.

    python -m nosa_tune.benchmarks.recording NAME FOLDER

It needs a GPU, and the library whose kernel it records. The same command continues after an
interruption.
"""

import argparse
import importlib
import json
import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal
from unittest import mock

import torch

from nosa_tune.benchmarks import libraries, other_calls, sglang_calls, vllm_spaces
from nosa_tune.checkpoint.source import Source
from nosa_tune.db.store import Store, database_path
from nosa_tune.db.values import Json
from nosa_tune.kernel_templates.linear.gate_up import GateUp, GateUpConfig
from nosa_tune.search.autotune import patch, summary, tuning
from nosa_tune.search.autotune.decision import Untunable
from nosa_tune.search.autotune.launch import Launch
from nosa_tune.search.core.problem import Candidate
from nosa_tune.search.core.study import Study
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.gpus import local_gpus
from nosa_tune.search.plans.templates import TemplateProblem
from nosa_tune.utils.space import MOST_LISTED_POINTS, Space

FACTS = "registers", "spills", "shared", "occupancy", "programs", "matrix"
# The fastest are timed again in turns, or the best would only be the luckiest.
LEADERS = 64
RACES = 3
_ATTENTION, _PRODUCT = map(Space.of, vllm_spaces.SPACES.values())
_LORA = {"BLOCK_S": [16, 32, 64, 128], "num_warps": [2, 4, 8, 16], "num_stages": [1, 2, 3, 4]}
_SCALED_PRODUCT = _PRODUCT.axes | {"num_warps": [2, 4, 8, 16], "num_stages": [1, 2, 3, 4, 5, 6]}
SPACES = {
    "kernel_unified_attention": _ATTENTION.axes
    | _ATTENTION.derived
    | {"num_warps": [1, 2, 4, 8], "num_stages": [1, 2, 3, 4], "maxnreg": [None, 128, 168, 232]},
    "_w8a8_triton_block_scaled_mm": _SCALED_PRODUCT,
    "_w8a8_block_int8_matmul": _SCALED_PRODUCT,
    "_w8a8_block_fp8_matmul": _SCALED_PRODUCT,
    "_sgemm_lora_a_kernel": _LORA | {"BLOCK_N": [16, 32, 64, 128], "BLOCK_K": [32, 64, 128, 256]},
    "_qkv_lora_b_kernel": _LORA | {"BLOCK_N": [32, 64, 128, 256], "BLOCK_K": [16, 32, 64, 128]},
    "_fwd_grouped_kernel_stage1": {
        "BLOCK_N": [16, 32, 64, 128, 256],
        "num_warps": [1, 2, 4, 8, 16],
        "num_stages": [1, 2, 3, 4, 5, 6],
        "maxnreg": [None, 64, 80, 96, 128, 168, 232],
    },
    "_chunk_state_fwd_kernel": {
        "BLOCK_SIZE_M": [16, 32, 64, 128],
        "BLOCK_SIZE_N": [32, 64, 128, 256],
        "BLOCK_SIZE_K": [16, 32, 64, 128],
        "num_warps": [2, 4, 8, 16],
        "num_stages": [2, 3, 4, 5],
    },
}
CALLS: dict[str, Callable[[], object]] = {
    "attention": partial(libraries.unified_attention, [2048], [2048]),
    "product": partial(libraries.block_fp8, 4096),
    "lora_shrink": sglang_calls.lora_shrink,
    "lora_expand": sglang_calls.lora_expand,
    "int8_product": sglang_calls.int8_product,
    "decode_attention": sglang_calls.decode_attention,
    "chunk_states": other_calls.mamba_chunk_states,
    "unsloth_product": partial(other_calls.unsloth_fp8_product, rows=512, columns=6144),
}


@dataclass(frozen=True)
class WideConfig(GateUpConfig):
    product: Literal["triton"] = "triton"
    tokens: Literal[32, 64, 128, 256] = 128  # type: ignore[assignment]
    columns: Literal[32, 64, 128, 256] = 128  # type: ignore[assignment]
    band: Literal[1, 2, 4, 8, 16, 32] = 16  # type: ignore[assignment]
    stages: Literal[2, 3, 4, 5, 6] = 3  # type: ignore[assignment]


class WideGateUp(GateUp):
    name = "wide_gate_up"
    config = WideConfig  # type: ignore[assignment]

    def starting_points(self) -> list[Any]:
        return [WideConfig()]


def every_config(study: Study) -> list[Candidate]:
    points = study.trials.space.points(random.Random(0))
    return list(
        dict.fromkeys([study.problem.starting_points()[0], *map(study.problem.parse, points)])
    )


def recorded(study: Study) -> Json:
    """Measures the study's whole space.

    The first row is the launch as written, or the default. A config that failed has no time.
    """
    trials = study.trials
    axes = study.trials.space.axes
    study.trialler.measure(
        [config for config in every_config(study) if config not in trials.entries]
    )
    leaders = trials.ranking()[:LEADERS]
    raced = zip(leaders, *(study.trialler.time_again(leaders) for _ in range(RACES)), strict=True)
    # Configs with the same machine code share one time.
    code = {
        config: measurement.compiled.get("launches", config)
        for config, measurement in trials.entries.items()
    }
    again = {code[config]: fmean(times) for config, *times in raced}
    first = study.problem.starting_points()[0]
    rows = []
    for config, measurement in sorted(trials.entries.items(), key=lambda entry: entry[0] != first):
        time = trials.time(config)
        if time:
            time = round(again.get(code[config], time), 1)
        rows.append(
            [*map(measurement.config.get, axes), time, *map(measurement.compiled.get, FACTS)]
        )
    return study.tuner.stamp | {
        "kernel": study.problem.name,
        "axes": axes,
        "facts": FACTS,
        "rows": rows,
    }


def of_template() -> Json:
    shape, budget = Source("nosa-8b").describe(None, open_weights=False)
    workers = local_gpus(None)[0]
    with closing(workers):
        workload = shape.workload(torch.bfloat16, budget, 1, 2048)
        problem = TemplateProblem(WideGateUp(), workload, device=workers.device)
        tuner = Tuner([workers], Store(database_path(), writable=True), 0)
        return recorded(Study(tuner, workers, problem))


def of_call(name: str) -> Json:
    found: list[Json] = []

    def record(launch: Launch, tuner: Tuner, stored: None) -> None:
        def record_problem(problem: Any) -> Json:
            return recorded(Study(tuner, tuner.gpus[0], problem))

        found.append(tuning.with_problem(launch, tuner, record_problem))
        raise Untunable("it was only recorded")

    patch.patch_triton(plain=True, spaces=__file__, trials=MOST_LISTED_POINTS)
    with mock.patch.object(tuning, "tune", record):
        CALLS[name]()
    if not found:
        raise SystemExit(f"nothing was recorded: {[row.outcome for row in summary.rows]}")
    return found[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*CALLS, "template"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    space = of_template() if arguments.name == "template" else of_call(arguments.name)
    text = json.dumps(space, separators=(",", ":")).replace("],[", "],\n[")
    (arguments.folder / f"{arguments.name}.json").write_text(text + "\n")


if __name__ == "__main__":
    importlib.import_module(__spec__.name).main()  # the workers must be able to import the template
