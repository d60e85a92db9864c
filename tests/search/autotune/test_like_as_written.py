"""Generated programs with plain launches, run without the tuner and then twice under it.

Their results are the same.

Each starts with a warm-up, and then changes its sizes. Some tiles in its space are wrong, and those
are the fastest.
"""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.search.autotune.plain_kernels import planted

KERNEL = """
import json, sys, time
import torch, triton, triton.language as tl

@triton.jit
def generated(x, scales, out, n, BLOCK: tl.constexpr):
    for tile in range({tiles}):
        at = tile * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at, at < n, 0.0) * {scale}
        {store}

def results(warm_up, sizes):
    found = []
    for index, n in enumerate([sizes[0], *sizes]):
        memory = torch.randint(1, 9, [3, 256], generator=torch.Generator().manual_seed(n)).float()
        if index == 0:
            memory.fill_(warm_up)
        generated[(1,)](*memory, n, BLOCK=16)
        found.append(memory.tolist())
    return found

if __name__ == "__main__":
    print(json.dumps(results(*json.loads(sys.argv[1]))))
"""
PARTS = {
    "tiles": ["tl.cdiv(n, BLOCK)", "n // BLOCK"],
    "scale": ["2", "tl.load(scales + at // 16)", "tl.load(scales + tile * BLOCK // 16)"],
    "store": [
        "tl.store(out + at, value, at < n)",
        "tl.store(out + at, value)",
        "tl.store(x + at, value, at < n)",
        "tl.atomic_add(out, tl.sum(value))",
        "tl.store(out + tile, tl.sum(value))",
    ],
}
SPACES = "SPACES = {'generated': {'BLOCK': [32, 64], 'num_warps': [4], 'num_stages': [3]}}"
KERNELS = st.fixed_dictionaries({name: st.sampled_from(choices) for name, choices in PARTS.items()})
SIZES = st.lists(st.sampled_from([128, 80, 96, 112, 192]), min_size=2, max_size=3, unique=True)


def module_of(parts, folder):
    file = folder / "program.py"
    file.write_text(KERNEL.format(**parts))
    (folder / "spaces.py").write_text(SPACES)
    exec(compile(file.read_text(), file, "exec"), scope := {"__name__": "program"})
    return scope


@planted
@pytest.mark.slow
@settings(max_examples=25)
@given(KERNELS, st.sampled_from([0.0, 1.0]), SIZES, st.booleans())
def test_the_results_are_those_without_the_tuner(
    plain, tmp_path_factory, parts, warm_up, sizes, tunes_again
):
    folder = tmp_path_factory.mktemp("generated")
    results = module_of(parts, folder)["results"]
    plain(plain=False)
    untuned = results(warm_up, sizes)
    options = {"spaces": folder / "spaces.py", "db": folder / "tuned.db"}
    plain(**options)
    assert results(warm_up, sizes) == untuned
    plain(**options, tune=tunes_again)  # as a later process, which meets the sizes in another order
    assert results(warm_up, sizes[::-1])[:0:-1] == untuned[1:]


@planted
@pytest.mark.slow
@settings(max_examples=2)
@given(KERNELS, SIZES)
def test_so_are_those_of_two_processes_that_tune_at_once(tmp_path_factory, parts, sizes):
    folder = tmp_path_factory.mktemp("generated")
    results = module_of(parts, folder)["results"]
    command = [
        sys.executable,
        "-m",
        "nosa_tune",
        "run",
        "--plain",
        "--spaces",
        "spaces.py",
        "--db",
        "tuned.db",
    ]
    orders = [sizes, sizes[::-1]]
    processes = [
        subprocess.Popen(
            [*command, "program.py", json.dumps([0.0, order])], cwd=folder, stdout=subprocess.PIPE
        )
        for order in orders
    ]
    assert [json.loads(process.communicate(timeout=300)[0]) for process in processes] == [
        results(0.0, order) for order in orders
    ]
