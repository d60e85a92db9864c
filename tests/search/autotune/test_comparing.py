"""Large elements excuse no others, rounding accuses no config, and no warm-up blinds a check."""

import pytest
import torch
import triton
import triton.language as tl

import nosa_tune
from tests.search.autotune.kernels import LARGEST_WINS, blocks, measured, outcomes
from tests.support.kernels import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*were not chosen", "error:.*went unchecked")
WIDTH = 104  # of which a tile of 64 drops the last 40


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


@triton.jit
def _scores(x, fills, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """With BLOCK=64, only the last of its 16 rows is wrong."""
    row = tl.arange(0, 16)
    column = tl.arange(0, 128)[None, :]
    stop = tl.where(row == 15, WIDTH // BLOCK * BLOCK, WIDTH)[:, None]
    total = tl.sum(tl.load(x + row[:, None] * WIDTH + column, column < stop, 0.0), 1)
    tl.store(out + row, total + tl.load(fills + row))


@pytest.mark.parametrize("reference", [None, lambda x, fills, out: out.copy_(x.sum(1) + fills)])
@pytest.mark.parametrize(
    ("large_rows", "fill", "scale"),
    [(1, -1e9, 1), (15, -1e9, 1), (15, -1e4, 1), (15, 0, 1e7), (8, -torch.inf, 1)],
)
def test_a_wrong_element_shows_beside_large_ones(db, reference, large_rows, fill, scale):
    x, fills, out = (
        random(16, WIDTH),
        torch.zeros(16, device=DEVICE),
        torch.zeros(16, device=DEVICE),
    )
    x[:large_rows] *= scale
    fills[:large_rows] = fill
    nosa_tune.autotune(blocks(2, 4, 64), [], reference=reference, **LARGEST_WINS)(_scores)[(1,)](
        x, fills, out, WIDTH
    )
    torch.testing.assert_close(out, x.sum(1) + fills)
    assert [status == "ok" for status in outcomes(db).values()] == [True, True, False]


@triton.jit
def _scale(x, out, rate, n, BLOCK: tl.constexpr):
    for tile in range(n // BLOCK):
        at = tile * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, rate * tl.load(x + at))


WARM_UPS = {
    "zeros": lambda: (torch.zeros(WIDTH), 3.0),
    "NaN": lambda: (torch.full([WIDTH], torch.nan), 3.0),
    "padded with zeros": lambda: (random(WIDTH).cpu() * (torch.arange(WIDTH) < 50), 3.0),
    "a rate of zero": lambda: (random(WIDTH), 0.0),
    "integer zeros": lambda: (torch.zeros(WIDTH, dtype=torch.int8), 3.0),
}


@pytest.mark.parametrize("reference", [None, lambda x, out, rate: out.copy_(rate * x)])
@pytest.mark.parametrize("warm_up", WARM_UPS)
def test_a_warm_up_hides_no_wrong_config(reference, warm_up):
    kernel = nosa_tune.autotune(blocks(4, 8, 64), ["n"], reference=reference, **LARGEST_WINS)(
        _scale
    )
    x, rate = WARM_UPS[warm_up]()
    kernel[(1,)](x.to(DEVICE), torch.zeros(WIDTH, device=DEVICE), rate, WIDTH)
    assert kernel.best_config.kwargs["BLOCK"] == 8


def test_a_kernel_that_scales_zeros_in_place_is_checked_too():
    kernel = nosa_tune.autotune(blocks(4, 8, 64), ["n"], **LARGEST_WINS)(_scale)
    x = torch.zeros(WIDTH, device=DEVICE)
    kernel[(1,)](x, x, 3.0, WIDTH)
    assert kernel.best_config.kwargs["BLOCK"] == 8


def test_a_small_step_that_skips_elements_shows():
    kernel = nosa_tune.autotune(blocks(4, 8, 64), ["n"], **LARGEST_WINS)(_scale)
    x = 1 + random(WIDTH)
    kernel[(1,)](x, x, 1.0001, WIDTH)
    assert kernel.best_config.kwargs["BLOCK"] == 8


def test_a_lone_wrong_config_fails_its_reference_on_zeros():
    kernel = nosa_tune.autotune(blocks(64), ["n"], reference=lambda x, out: out.copy_(3 * x))(
        _scale
    )
    with pytest.raises(nosa_tune.SearchError, match="on redrawn data"):
        kernel[(1,)](*torch.zeros(2, WIDTH, device=DEVICE), 3.0, WIDTH)


@triton.jit
def _ragged(x, out, length, BLOCK: tl.constexpr):
    for tile in range(tl.load(length) // BLOCK):
        at = tile * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 3 * tl.load(x + at))


def test_a_warm_up_whose_lengths_are_zero_settles_nothing(db):
    kernel = nosa_tune.autotune(blocks(64, 4, 8), [], **LARGEST_WINS)(_ragged)
    x, out = random(WIDTH), torch.zeros(WIDTH, device=DEVICE)
    with pytest.warns(UserWarning, match="nothing to do yet"):
        kernel[(1,)](x, out, torch.tensor([0], device=DEVICE))
    for _ in range(70):
        kernel[(1,)](x, out, torch.tensor([0], device=DEVICE))
    assert len(measured(db)) == 3
    kernel[(1,)](x, out, torch.tensor([WIDTH], device=DEVICE))
    assert torch.equal(out, 3 * x)


@triton.jit
def _sum_into(x, out, BLOCK: tl.constexpr):
    tl.atomic_add(out, tl.sum(tl.log(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))))


@pytest.mark.parametrize("x", [torch.ones(256), 1 + torch.arange(256.0)], ids=["ones", "positive"])
def test_redrawn_data_keep_a_kernels_domain_and_the_zeros_that_it_adds_to(db, x):
    kernel = nosa_tune.autotune(
        blocks(16, 64), [], reference=lambda x, out: out.copy_(x.log().sum()[None])
    )(_sum_into)
    kernel[lambda meta: (256 // meta["BLOCK"],)](x.to(DEVICE), torch.zeros(1, device=DEVICE))
    assert outcomes(db) == {16: "ok", 64: "ok"}


@triton.jit
def _lower_row_sums(x, out, BLOCK: tl.constexpr):
    """It takes the zeros above the diagonal on trust, and reads only some of them."""
    row = tl.program_id(0)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, row + 1, BLOCK):
        total += tl.load(x + row * 8 + start + tl.arange(0, BLOCK))
    tl.store(out + row, tl.sum(total))


def test_a_kernel_that_relies_on_its_datas_structure_still_runs_and_is_not_called_checked():
    kernel = nosa_tune.autotune(blocks(2, 4), [], reference=lambda x, out: out.copy_(x.sum(1)))(
        _lower_row_sums
    )
    x, out = random(8, 8).tril(), torch.zeros(8, device=DEVICE)
    with pytest.warns(UserWarning, match="out of .* went unchecked"):
        kernel[(8,)](x, out)
    torch.testing.assert_close(out, x.sum(1))


@triton.jit
def _products(x, y, out, BLOCK: tl.constexpr):
    row = tl.arange(0, 64)
    total = tl.zeros([64, 64], tl.float32)
    for start in tl.static_range(0, 64, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        left = tl.load(x + row[:, None] * 64 + inner[None, :])
        right = tl.load(y + inner[:, None] * 64 + row[None, :])
        total += tl.dot(left, right).to(tl.float16)
    tl.store(out + row[:, None] * 64 + row[None, :], total)


@pytest.mark.parametrize("reference", [None, lambda x, y, out: out.copy_(x.float() @ y.float())])
def test_rounding_in_sums_that_cancel_accuses_no_config_whatever_each_rows_scale(db, reference):
    x, y = (random(2, 64, 64) - 0.5).half()
    x *= torch.logspace(-2, 2, 64, device=DEVICE)[:, None]
    nosa_tune.autotune(blocks(16, 32, 64), [], reference=reference)(_products)[(1,)](
        x, y, torch.zeros_like(x)
    )
    assert set(outcomes(db).values()) == {"ok"}


@triton.jit
def _widen(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(out + at, tl.load(x + at).to(tl.float32) * (1.03 if BLOCK == 64 else 1.0))


@pytest.mark.parametrize("reference", [None, lambda x, out: out.copy_(x.float())])
def test_an_8_bit_input_does_not_loosen_a_wide_outputs_check(reference):
    kernel = nosa_tune.autotune(blocks(4, 8, 64), [], reference=reference, **LARGEST_WINS)(_widen)
    kernel[(1,)](random(16).to(torch.float8_e4m3fn), torch.zeros(16, device=DEVICE))
    assert kernel.best_config.kwargs["BLOCK"] == 8


@triton.jit
def _partial_dots(x, y, parts, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        parts + tl.program_id(0),
        tl.sum(tl.load(x + at, at < 256, 0.0) * tl.load(y + at, at < 256, 0.0)),
    )


def test_partial_sums_that_are_all_zero_accuse_no_config(db):
    kernel = nosa_tune.autotune(blocks(64, 128, 256, 512, 1024), [])(_partial_dots)
    with pytest.warns(UserWarning, match="parts of .* went unchecked"):
        kernel[lambda meta: (triton.cdiv(256, meta["BLOCK"]),)](
            random(256), 0 * random(256), 1 + random(4)
        )
    assert set(outcomes(db).values()) == {"ok"}
