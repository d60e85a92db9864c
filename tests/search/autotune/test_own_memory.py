"""No trial launch reaches the user's memory, and a call that no worker can judge runs once."""

import threading

import pytest
import torch
import triton
import triton.language as tl

import nosa_tune
from nosa_tune.search.autotune import summary
from nosa_tune.search.autotune.arguments import holds_addresses, writable
from tests.search.autotune.kernels import blocks, measured
from tests.search.autotune.plain_kernels import planted
from tests.support.kernels import DEVICE


@triton.jit
def _increment_each(table, BLOCK: tl.constexpr):
    """Each row of the table is a length and an address."""
    row = table.to(tl.pointer_type(tl.int64)) + 2 * tl.program_id(0)
    at = tl.arange(0, BLOCK)
    values = tl.load(row + 1).to(tl.pointer_type(tl.float32)) + at
    tl.store(values, tl.load(values, at < tl.load(row)) + 1, at < tl.load(row))


@pytest.mark.parametrize(
    "dtype", [torch.int64, pytest.param(torch.uint8, marks=pytest.mark.slow)], ids=str
)
def test_a_kernel_that_follows_a_table_of_addresses_is_applied_once(dtype):
    """In bytes, the addresses are not seen, and every config crashes in the worker."""
    weights = [torch.zeros(size, device=DEVICE) for size in (1 << 20, 1 << 21)]
    table = torch.tensor([[40, tensor.data_ptr()] for tensor in weights], device=DEVICE).view(dtype)
    with pytest.warns(UserWarning, match="untuned|unchecked"):
        nosa_tune.autotune(blocks(64, 128), [])(_increment_each)[(2,)](table)
    assert [tensor.sum().item() for tensor in weights] == [40, 40]
    assert all(tensor.max() == 1 for tensor in weights)


def test_addresses_are_told_from_other_large_numbers():
    held = torch.zeros(1 << 20, device=DEVICE)
    address = held.data_ptr()
    for value in (address, (3, address), torch.tensor([0] * (1 << 21) + [address])):
        assert holds_addresses({"value": value})
    assert not holds_addresses(
        {"seed": 2**62 + 1, "hashes": torch.tensor([2**61, -(2**61), 2**41])}
    )


@triton.jit
def _increment_beyond(first, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(first + at, tl.load(first + at, at < 16) + 1, at < 16)


def test_trials_in_this_process_put_back_what_lies_beyond_a_view():
    lock = threading.Lock()  # which no worker can be sent
    memory = torch.zeros(16, device=DEVICE)
    kernel = nosa_tune.autotune(blocks(16, 32, pre_hook=lambda named: lock.locked()), [])(
        _increment_beyond
    )
    with pytest.warns(UserWarning, match="timed in this process"):
        kernel[(1,)](memory[:1])
    assert memory.tolist() == [1] * 16


def receiving():
    """Its peer's flag is raised only in this process, just before each real launch."""

    @triton.jit
    def receive(flag, out, n, BLOCK: tl.constexpr):
        while tl.load(flag, volatile=True) == 0:
            pass
        tl.store(out + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < n)

    def run(flag, *args, own=receive.run, **kwargs):
        return own(flag.fill_(1), *args, **kwargs)

    receive.run = run
    return receive


def received(kernel, n, **constants):
    out = torch.zeros(n, device=DEVICE)
    kernel[(1,)](torch.zeros(1, dtype=torch.int32, device=DEVICE), out, n, **constants)
    return out.tolist() == [1] * n


@planted
@pytest.mark.slow
def test_a_kernel_that_waits_for_a_peer_runs_and_costs_two_timeouts_in_all(db):
    for n in (8, 8, 9):
        with pytest.warns(UserWarning, match="runs untuned .* waits for another process"):
            assert received(
                nosa_tune.autotune(blocks(16, 32, 64, 128), ["n"], timeout=1)(receiving()), n
            )
    assert [measurement.status for measurement in measured(db)] == ["timeout"] * 2


@planted
@pytest.mark.slow
def test_a_plain_one_costs_a_single_timeout(plain, db, capfd):
    for n in (8, 8, 30):
        plain(timeout=1)
        assert received(receiving(), n, BLOCK=32)
    assert capfd.readouterr().err.count("tuning") == 1
    assert "it hangs in a worker" in summary.rows[-1].outcome


@triton.jit
def _first_row(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < 16), at < 16)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_an_expanded_argument_is_never_gone_through(dtype):
    """It has more elements than any machine could visit or hold."""
    row = torch.arange(16, device=DEVICE).to(dtype)
    out = torch.zeros_like(row)
    nosa_tune.autotune(blocks(16, 32), [])(_first_row)[(1,)](row.expand(1 << 44, 16), out)
    assert torch.equal(out, row)
    assert writable(torch.zeros(1000).unfold(0, 500, 1)).shape == (1000,)
