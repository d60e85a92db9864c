"""A plain launch gives the results that it gave without the tuner."""

import pytest
import torch
import triton
import triton.language as tl

from nosa_tune.db.store import Store
from nosa_tune.search.autotune import summary
from tests.search.autotune.kernels import measured
from tests.search.autotune.plain_kernels import (
    by_warps,
    given,
    larger_is_faster,
    launch,
    planted,
    spaces,
    tripling,
)
from tests.support.kernels import DEVICE

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("plain")]


def hooked(function, hook):
    kernel = triton.jit(function)
    kernel.add_pre_run_hook(hook)
    return kernel


def _shift(x, scratch, out, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    at = tl.arange(0, BLOCK)
    tl.store(scratch + first + at, tl.sin(tl.exp(tl.load(x + first + at))))
    tl.store(out + first + at, tl.load(scratch + first + (at + 1) % BLOCK))


def test_a_kernel_that_reads_what_it_wrote_is_measured_only_as_written(db):
    x, scratch, out = torch.rand(3, 4, 2048, device=DEVICE)
    hooked(_shift, lambda *_, **__: None)[(4,)](x, scratch, out, 2048, num_warps=1)
    assert summary.rows[-1].outcome == "as written: it may read what it wrote to scratch"
    assert [measurement.config for measurement in measured(db)] == [
        {"num_stages": 3, "num_warps": 1}
    ]
    assert torch.equal(out, scratch.roll(-1, 1))


@planted
@pytest.mark.slow
def test_a_winner_must_repeat_its_result_many_times(tmp_path, db):
    def fails_now_and_then(x, out, *_, **__):
        by_warps()(x, out)
        if given()["num_warps"] == 16:
            with (tmp_path / "launches").open("ab") as file:
                file.write(b".")
            if (tmp_path / "launches").stat().st_size % 19 == 0:
                x.mul_(2)

    assert launch(tripling(fails_now_and_then))["num_warps"] == 8
    [flaky] = (measurement for measurement in measured(db) if measurement.config["num_warps"] == 16)
    assert flaky.detail == "its out changes from launch to launch"


def _scaled(x, scales, out, n, BLOCK: tl.constexpr):
    """One scale for each 16 elements, so only that tile is right."""
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at).to(tl.float32) * tl.load(scales + start // 16))


@planted
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32], ids=str)
def test_equal_scales_do_not_make_a_wrong_tile_look_right(plain, tmp_path, dtype):
    plain(spaces=spaces(tmp_path, "{'BLOCK': [128], 'num_warps': [4]}", "_scaled"))
    kernel = hooked(_scaled, lambda *args, **_: larger_is_faster(*args[1:]))
    x = torch.randn(128).to(dtype)
    for scales in (torch.ones(8), 1 + 0.01 * torch.arange(8)):
        kernel[(1,)](x, scales, out := torch.zeros(128), 128, 16)
        assert torch.equal(out, x.float() * scales.repeat_interleave(16))


def _nearly_copy(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * (1.0002 if BLOCK == 64 else 1.0), at < n)


@planted
@pytest.mark.parametrize(
    ("dtype", "moves"), [(torch.float32, False), (torch.float16, True)], ids=str
)
def test_it_is_held_to_rounding_in_its_outputs_type(plain, tmp_path, dtype, moves):
    plain(spaces=spaces(tmp_path, "{'BLOCK': [64], 'num_warps': [4]}", "_nearly_copy"))
    hooked(_nearly_copy, larger_is_faster)[(1,)](
        torch.randn(16), torch.zeros(16, dtype=dtype), 16, 16
    )
    assert (summary.rows[-1].outcome == "BLOCK 16 → 64") == moves


def _row_sums(x, out, n, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        total += tl.load(x + tl.program_id(0) * n + start + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(total))


@planted
@pytest.mark.parametrize("mode", ["torch", "vllm"])
def test_a_deterministic_mode_keeps_the_order_of_a_sum(plain, tmp_path, monkeypatch, request, mode):
    def start():
        plain(spaces=spaces(tmp_path, "{'BLOCK': [256], 'num_warps': [4]}", "_row_sums"))

    kernel = hooked(_row_sums, larger_is_faster)
    x = torch.rand(1, 256)
    start()
    kernel[(1,)](x, torch.zeros(1), 256, 16)
    assert summary.rows[-1].outcome == "BLOCK 16 → 256"
    if mode == "torch":  # which a program may turn on at any time
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
        torch.use_deterministic_algorithms(True)
    else:
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        start()
    kernel[(1,)](x, torch.zeros(1), 256, 16)
    assert (
        summary.rows[-1].outcome
        == "as written: in a deterministic mode, its sums must keep their order"
    )


@planted
def test_in_a_deterministic_mode_only_equal_bits_will_do(monkeypatch):
    def off_by_a_rounding(x, out, *_, **__):
        by_warps()(x, out)
        x.mul_(1 + 2e-7 if given()["num_warps"] == 16 else 1)

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert launch(tripling(off_by_a_rounding))["num_warps"] == 8


@pytest.mark.gpu
def test_a_float32_rows_sum_does_not_come_to_depend_on_its_batch(plain, monkeypatch):
    monkeypatch.setattr(
        "nosa_tune.search.autotune.plain.describing.CHOICES", {"num_warps": (1, 4, 16, 32)}
    )
    kernel, x = triton.jit(_row_sums), torch.randn(512, 1 << 16, device=DEVICE)
    sums = []
    for rows in (8, 512):
        kernel[(rows,)](x, out := x.new_zeros(rows), x.shape[1], 4096)
        sums.append(out[:8])
    assert torch.equal(*sums)


@planted
def test_a_launch_for_one_warp_stays_so_where_its_arguments_share_memory():
    kernel = tripling(by_warps())
    assert launch(kernel, 16, num_warps=1)["num_warps"] == 16
    memory = torch.zeros(17)
    kernel[(1,)](memory[1:], memory[:-1], 16, BLOCK=16, num_warps=1)
    assert kernel.launched[-1]["num_warps"] == 1


def _by_tuple(x, out, shape, BLOCK: tl.constexpr):
    if BLOCK < 0:  # a tile that chooses the code is not taken to be free
        return
    for tile in range(shape[0] // BLOCK):
        at = tile * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 3 * tl.load(x + at))


@planted
def test_a_moved_constant_is_checked_at_each_size_even_in_a_tuple(plain, tmp_path, db):
    plain(spaces=spaces(tmp_path, "{'BLOCK': [512], 'num_warps': [4]}", "_by_tuple"))
    kernel = hooked(_by_tuple, larger_is_faster)
    for n in (2048, 1792, 1536, 1792):
        kernel[(1,)](x := torch.randn(n), out := torch.zeros(n), (n,), 64)
        assert torch.equal(out, 3 * x)
    assert [row.outcome for row in summary.rows] == [
        "BLOCK 64 → 512",
        "as written: its winner is wrong at these sizes",
        "BLOCK 64 → 512",
    ]
    [winner] = Store(db, writable=False).winners()
    assert [sizes["shape"] for sizes in winner.evidence.sizes] == ["(2048)", "(1536)"]


def test_a_step_a_seed_or_a_position_is_no_reason_to_tune_again(plain, capfd):
    @triton.jit
    def log(history, x, step, seed, position):
        value = tl.load(x) / step + tl.rand(seed, tl.program_id(0))
        tl.store(history + position, value)

    plain(trials=1)
    history, x = torch.zeros(2, 100, device=DEVICE)
    for step in range(2, 100):
        log[(1,)](history, x, step, step**4, step)
    assert capfd.readouterr().err.count("tuning") == 1


@pytest.mark.parametrize(
    "name", ["_sizes", "_own_grid", "_own_int", "int", "callable", "self", "signature"]
)
@pytest.mark.parametrize("module", [{}, {"__name__": "made"}], ids=["no module", "a module"])
def test_a_generated_kernel_runs_whatever_its_arguments_are_called(plain, tmp_path, name, module):
    plain(tune=False)
    file = tmp_path / "made.py"
    file.write_text(f"@triton.jit\ndef fill(out, {name}):\n    tl.store(out, {name})\n")
    exec(compile(file.read_text(), file, "exec"), scope := module | {"triton": triton, "tl": tl})
    scope["fill"][(1,)](out := torch.zeros(1, device=DEVICE), 3)
    assert (out.item(), summary.rows[-1].outcome) == (3, "as written: tuning is off")


def test_keyword_only_and_starred_parameters_reach_triton_as_they_were_given(plain):
    def keyword_only(out, *, BLOCK: tl.constexpr, EVEN: tl.constexpr = True):
        tl.store(out + tl.arange(0, BLOCK), 1.0)

    def starred(out, *sources):
        tl.store(out, tl.load(sources[0]))

    plain(tune=False)
    seen = []
    x = torch.zeros(4, device=DEVICE)
    for function, args, kwargs in [(keyword_only, (x,), {"BLOCK": 4}), (starred, (x, x, x), {})]:
        kernel = triton.jit(function)
        kernel.run = lambda *args, grid, warmup, **kwargs: seen.append((args, kwargs))
        kernel[(1,)](*args, **kwargs)
        assert seen.pop() == (args, kwargs)


def test_an_empty_grid_settles_nothing_for_the_launches_after_it(plain):
    plain(trials=1)
    kernel = tripling()
    x = torch.ones(32, device=DEVICE)
    for programs in (0, 2):
        kernel[(programs,)](x, torch.zeros_like(x), 32, 16)
    assert [bool(row.line.before_us) for row in summary.rows] == [False, True]


def test_a_space_without_a_module_spares_a_namesake_that_lacks_its_constant(plain, tmp_path):
    plain(spaces=spaces(tmp_path, "{'TILE': [64]}"), trials=1)
    with pytest.warns(
        UserWarning, match="tuned without the space for triple: the space names 'TILE'"
    ):
        assert launch(tripling())["BLOCK"] == 16
