"""What a kernel's IR and its source say of it. The IR comes from the real compiler, in a worker."""

from contextlib import closing

import pytest
import torch
import triton
import triton.language as tl

from nosa_tune.search.autotune.analysis.roles import roles_of
from nosa_tune.search.autotune.replay.call import Call, SentConfig
from nosa_tune.search.autotune.replay.problem import read_hazards
from nosa_tune.search.autotune.replay.snapshot import snapshot_of
from nosa_tune.search.core.workers.fork_server import ForkServer
from nosa_tune.search.core.workers.worker import Worker

HEAD = """
import triton, triton.language as tl
@triton.jit
def read_next(pointer, at):
    return tl.load(pointer + (at + 1) % 128)
@triton.jit
def kernel(x, scratch, out, flags, n):
    at = tl.arange(0, 128)
    value = tl.load(x + at)
"""
RACES = {
    "a load after a store": (
        "tl.store(scratch + at, value); tl.store(out + at, tl.load(scratch + 127 - at))"
    ),
    "through a helper": "tl.store(scratch + at, value); tl.store(out + at, read_next(scratch, at))",
    "a shift in place": "tl.store(x + (at + 1) % 128, value)",
    "in the next round of a loop": (
        "for i in range(n):\n tl.store(scratch + at + i + 1, 2 * tl.load(scratch + at + i))"
    ),
    "through a pointer that a loop carries": (
        "p = scratch + at\nfor i in range(n):\n tl.store(p, value); p += 128\ntl.store(out, "
        "tl.load(scratch + 5))"
    ),
    "through a choice of pointers": (
        "tl.store(scratch + at, value); tl.store(out + at, tl.load(tl.where(at < n, x, "
        "scratch) + 127 - at))"
    ),
    "in a branch that n=1 hides": (
        "if n > 1:\n tl.store(scratch + at, value); tl.store(out, tl.load(scratch + 99))"
    ),
    "past a barrier that may be skipped": (
        "tl.store(scratch + at, value)\nif n > 5:\n tl.debug_barrier()\ntl.store(out, "
        "tl.load(scratch + 99))"
    ),
    "after an atomic sum": (
        "tl.atomic_add(scratch + at, value); tl.store(out, tl.load(scratch + 99))"
    ),
    "a lock": (
        "while tl.atomic_cas(flags, 0, 1) == 1:\n pass\ntl.store(out + at, value); "
        "tl.atomic_xchg(flags, 0)"
    ),
    "through an address": (
        "tl.store(tl.load(flags).to(tl.int64).to(tl.pointer_type(tl.float32)) + at, value)"
    ),
}
SAFE = {
    "a map": "tl.store(out + at, value)",
    "an update in place": "tl.store(x + at, 2 * value)",
    "an update by a sum": "tl.store(x + at, value - tl.sum(value))",
    "a barrier": (
        "tl.store(scratch + at, value); tl.debug_barrier(); tl.store(out + at, "
        "tl.load(scratch + 127 - at))"
    ),
    "two pointers that a loop carries": (
        "p = x + at; q = out + at\nfor i in range(n):\n tl.store(q, tl.load(p)); p += 128; q += 128"
    ),
    "an atomic sum": "tl.atomic_add(out, tl.sum(value))",
}


@pytest.fixture(scope="module")
def hazards(tmp_path_factory):
    def hazards(body, **tensors):
        file = tmp_path_factory.mktemp("kernel") / "made.py"
        file.write_text(HEAD + "".join(f"    {line}\n" for line in body.splitlines()))
        exec(compile(file.read_text(), file, "exec"), scope := {"__name__": "made"})
        named = (
            {name: torch.zeros(256) for name in ("x", "scratch", "out")}
            | {"flags": torch.zeros(1).int()}
            | tensors
        )
        call = Call(
            scope["kernel"], (*named.values(), 1), {}, [{"grid": (1,), "warmup": False}], [None]
        )
        with snapshot_of(call) as snapshot:
            return worker.call(300, read_hazards, snapshot, SentConfig((), 0), {"n"}, 90)

    with closing(Worker(ForkServer({"TRITON_INTERPRET": "0"}))) as worker:
        yield hazards


@pytest.mark.parametrize("case", RACES)
def test_a_kernel_that_may_read_what_it_wrote_keeps_its_warps_and_stages(hazards, case):
    assert hazards(RACES[case]).objection(4, 4)


@pytest.mark.parametrize("case", SAFE)
def test_one_that_is_shown_to_be_safe_may_change_them(hazards, case):
    assert hazards(SAFE[case]).objection(1, 32) is None


def test_arguments_that_share_memory_count_as_one_tensor(hazards):
    memory = torch.zeros(512)
    assert (
        hazards(SAFE["a map"], x=memory[:256], out=memory[1:257]).race
        == "it may read what it wrote to out"
    )
    assert not hazards(SAFE["a map"], x=memory[:256], out=memory[:256]).race
    assert not hazards(SAFE["a map"], x=memory[:256], out=memory[256:]).race


def test_an_updated_value_that_also_goes_elsewhere_needs_a_thread_to_itself(hazards):
    tile = hazards("tl.store(x + at, 2 * value); tl.store(out + at, value)")
    assert [bool(tile.objection(1, warps)) for warps in (4, 8)] == [False, True]
    counter = hazards(
        "old = tl.load(flags); tl.store(flags, old + 1); tl.store(out + at, value + old)"
    )
    assert counter.objection(1, 2)


def test_two_stores_that_one_warp_kept_in_order_stay_in_one_warp(hazards):
    twice = hazards("tl.store(out + at, 0.0); tl.store(out + 100, 1.0)")
    assert [bool(twice.objection(*warps)) for warps in ((1, 4), (1, 1), (4, 8))] == [
        True,
        False,
        False,
    ]


@triton.jit
def _load_row(x, row, stride, width):
    at = tl.arange(0, 16)
    return tl.load(x + row * stride + at, mask=at < width)


@triton.jit
def _step(x, rows, codes, out, stride, width, repeats, position, step, seed, first):
    row = tl.load(rows + tl.program_id(0))
    value = _load_row(x, row, stride, width) * tl.load(codes) / step
    for _ in range(repeats):
        value = tl.where((value > 0) & (tl.rand(seed, tl.arange(0, 16)) > 0.5), value, 0.0)
    if first == 1:
        value += 1
    tl.store(out + position + tl.arange(0, 16), value)


@triton.jit
def _gather(x, rows, codes, out):
    tl.store(out, tl.load(x + tl.load(rows)) * tl.load(codes))


def test_the_source_tells_sizes_from_offsets_and_from_mere_data():
    roles = roles_of(_step)
    assert roles.sizes == {"width", "repeats"}
    assert {"stride", "position", "first"} <= roles.steering
    assert roles.steering.isdisjoint({"step", "seed"})
    assert roles_of(_gather).indices == {"rows"}
