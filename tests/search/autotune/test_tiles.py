"""The analysis of tiles. What it calls free must give the launch's own results at every length."""

import random

import pytest
import torch
import triton
import triton.language as tl

from nosa_tune.search.autotune.analysis.tiles.following import following
from nosa_tune.search.autotune.kernel import Kernel
from nosa_tune.search.autotune.launch import evaluated
from tests.search.autotune.tiled_kernels import FIXED, FREE, GUARDED, generate
from tests.support.kernels import DEVICE


def tiles_of(jit, *args, **constants):
    kernel = Kernel(jit)
    return kernel.tiles(kernel.defaults | kernel.named(args, constants))


def launched_with(jit, grid, args, constants, moved):
    """Whether it moved, as it does unless a guard fails."""
    named = Kernel(jit).named(args, constants)
    follow = following(tiles_of(jit, *args, **constants), moved).compiled(jit.arg_names)
    new_grid = follow(evaluated(grid, named), [named[name] for name in jit.arg_names])
    jit[new_grid or grid](*args, **constants | (moved if new_grid else {}))
    return new_grid is not None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", FREE + GUARDED)
def test_a_free_tile_moves_and_no_call_is_ever_wrong(tmp_path, kind, seed):
    made = generate(kind, seed, tmp_path)
    assert tiles_of(made.kernel, *made.arguments(1), TILE=made.tile).movable == ["TILE"]
    moves = []
    for n in (1, 128, *random.Random(seed).sample(range(2, 200), 3)):
        want = made.arguments(n)
        made.kernel[made.grid(n)](*want, TILE=made.tile)
        for tile in made.tile // 2, made.tile * 4:
            got = made.arguments(n)
            moves.append(
                launched_with(made.kernel, made.grid(n), got, {"TILE": made.tile}, {"TILE": tile})
            )
            torch.testing.assert_close(got[1], want[1], atol=1e-4, rtol=1e-4)
    assert all(moves) if kind in FREE else (any(moves) and not all(moves))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", FIXED)
def test_a_tile_that_has_a_say_in_some_result_stays(tmp_path, kind, seed):
    made = generate(kind, seed, tmp_path)
    tiles = tiles_of(made.kernel, *made.arguments(1), TILE=made.tile)
    assert (tiles.movable, tiles.unfollowed) == ([], "")
    assert ("TILE" in tiles.staying) == (kind != "row")

    results = []
    for tile in made.tile, 4 * made.tile:
        arguments = made.arguments(170)
        made.tile = tile
        made.kernel[made.grid(170)](*arguments, TILE=tile)
        results.append(arguments[1])
    assert not torch.allclose(*results, atol=1e-3)


@triton.jit
def product(
    a,
    b,
    c,
    scales,
    m,
    n,
    k,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    across = tl.cdiv(n, COLUMNS)
    first = tl.program_id(0) // (GROUP * across) * GROUP
    height = min(tl.cdiv(m, ROWS) - first, GROUP)
    row_piece = first + tl.program_id(0) % height
    column_piece = tl.program_id(0) % (GROUP * across) // height
    row = row_piece * ROWS + tl.arange(0, ROWS)
    column = column_piece * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)
    a += (row % m)[:, None] * k + depth[None, :]
    b += depth[:, None] * n + (column % n)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for piece in range(tl.cdiv(k, DEPTH)):
        is_inside = depth < k - piece * DEPTH
        part = tl.dot(
            tl.load(a, is_inside[None, :], 0.0),
            tl.load(b, is_inside[:, None], 0.0),
            input_precision="ieee",
        )
        total += part if scales is None else part * tl.load(scales + piece * DEPTH // 32)
        a += DEPTH
        b += DEPTH * n
    tl.store(
        c + row[:, None] * n + column[None, :], total, (row < m)[:, None] & (column < n)[None, :]
    )


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (70, 33, 50), (130, 100, 17)])
def test_a_product_on_a_swizzled_grid_moves_all_three_but_not_a_depth_that_has_scales(m, n, k):
    a, b, c = (torch.randn(*shape, device=DEVICE) for shape in ((m, k), (k, n), (m, n)))
    constants = {"ROWS": 32, "COLUMNS": 16, "DEPTH": 32, "GROUP": 2}
    assert tiles_of(product, a, b, c, a, m, n, k, **constants).movable == [
        "ROWS",
        "COLUMNS",
        "GROUP",
    ]
    grid = (triton.cdiv(m, 32) * triton.cdiv(n, 16),)
    assert launched_with(
        product,
        grid,
        (a, b, c, None, m, n, k),
        constants,
        {"ROWS": 16, "COLUMNS": 64, "DEPTH": 16, "GROUP": 4},
    )
    torch.testing.assert_close(c, a @ b, atol=1e-4, rtol=1e-4)


@triton.jit
def count_visits(visits, rows, columns, GROUP: tl.constexpr, STYLE: tl.constexpr):
    program = tl.program_id(0)
    first = program // (GROUP * columns) * GROUP
    height = GROUP if STYLE == "no short group" else min(rows - first, GROUP)
    in_group = program % (GROUP * columns)
    row = first + (in_group if STYLE == "by its place in the group" else program) % height
    visit = 1
    if STYLE == "stores the program":
        visit = program
    if STYLE == "stores the group":
        visit = first
    if STYLE == "stores the other row":
        visit = first + in_group % height
    tl.atomic_add(visits + row * columns + in_group // height, visit, row < rows)


@pytest.mark.parametrize("style", ["usual", "by its place in the group"])
def test_a_grouped_order_changes_only_where_the_grid_has_each_tile_once(style):
    constants = {"GROUP": 2, "STYLE": style}
    for rows, columns, group in (1, 1, 8), (7, 3, 4), (7, 5, 1), (11, 2, 8):
        visits = torch.zeros(rows, columns, dtype=torch.int32, device=DEVICE)
        arguments = visits, rows, columns
        moved = {"GROUP": group}
        assert launched_with(count_visits, (rows * columns,), arguments, constants, moved)
        assert visits.eq(1).all()
    assert not launched_with(count_visits, (rows * columns - 3,), arguments, constants, moved)


@pytest.mark.parametrize(
    "style", ["no short group", "stores the program", "stores the group", "stores the other row"]
)
def test_a_grouped_order_that_has_a_say_in_the_result_stays(style):
    results = []
    for group in 2, 8:
        visits = torch.zeros(11, 4, dtype=torch.int32, device=DEVICE)
        count_visits[(44,)](visits, 11, 4, GROUP=group, STYLE=style)
        results.append(visits)
    assert not torch.equal(*results)
    tiles = tiles_of(count_visits, visits, 11, 4, GROUP=2, STYLE=style)
    assert (tiles.movable, tiles.unfollowed) == ([], "")


@triton.jit
def sequence_of(edges, sequences, TOKENS: tl.constexpr):
    found = 0
    while (found + 1 < sequences) & (
        tl.load(edges + found + 1) // TOKENS + found + 1 <= tl.program_id(0)
    ):
        found += 1
    return found


@triton.jit
def attend(
    q,
    k,
    out,
    edges,
    sequences,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    MASK: tl.constexpr,
):
    """Packed sequences with two heads to a token. Its keys are its values."""
    sequence = sequence_of(edges, sequences, TOKENS)
    start = tl.load(edges + sequence)
    length = tl.load(edges + sequence + 1) - start
    piece = tl.program_id(0) - (start // TOKENS + sequence)
    if piece * TOKENS >= length:
        return
    token = piece * TOKENS + tl.arange(0, ROWS) // 2
    at = ((start + token) * 2 + tl.arange(0, ROWS) % 2)[:, None] * 16 + tl.arange(0, 16)[None, :]
    queries = tl.load(q + at, (token < length)[:, None], 0.0)
    top = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, 16], tl.float32)
    end = tl.minimum(length, (piece + 1) * TOKENS)
    for first in range(0, end, KEYS):
        key = first + tl.arange(0, KEYS)
        keys = tl.load(
            k + (start + key)[:, None] * 16 + tl.arange(0, 16)[None, :], (key < end)[:, None], 0.0
        )
        is_seen = (key < end)[None, :]
        if MASK == "causal":
            is_seen &= key[None, :] <= token[:, None]
        logits = tl.where(is_seen, tl.dot(queries, keys.T, input_precision="ieee"), -float("inf"))
        higher = tl.maximum(top, tl.max(logits, 1))
        weights = tl.exp(logits - higher[:, None])
        total = total * tl.exp(top - higher) + tl.sum(weights, 1)
        weighted = weighted * tl.exp(top - higher)[:, None] + tl.dot(
            weights, keys, input_precision="ieee"
        )
        top = higher
    tl.store(out + at, weighted / total[:, None], (token < length)[:, None])


@pytest.mark.parametrize(
    "moved", [{"ROWS": 128, "TOKENS": 64, "KEYS": 16}, {"ROWS": 16, "TOKENS": 8, "KEYS": 64}]
)
def test_causal_attention_over_ragged_sequences_moves_its_rows_with_its_tokens(moved):
    edges = torch.tensor([0, 1, 70, 103, 110], device=DEVICE)
    q, k = torch.randn(110, 2, 16, device=DEVICE), torch.randn(110, 16, device=DEVICE)
    want, got = torch.zeros_like(q), torch.zeros_like(q)
    constants = {"ROWS": 32, "TOKENS": 16, "KEYS": 32, "MASK": "causal"}
    tiles = tiles_of(attend, q, k, got, edges, 4, **constants)
    assert tiles.are_free_to_be(moved)
    assert not tiles.are_free_to_be({"ROWS": moved["ROWS"]})
    attend[(110 // 16 + 4,)](q, k, want, edges, 4, **constants)
    assert launched_with(attend, (110 // 16 + 4,), (q, k, got, edges, 4), constants, moved)
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)

    # Without the mask, a token sees its whole tile.
    assert tiles_of(attend, q, k, got, edges, 4, **constants | {"MASK": "none"}).movable == ["KEYS"]


def test_a_grid_that_stops_short_of_its_mask_keeps_its_tile():
    @triton.jit
    def increment(x, n, TILE: tl.constexpr):
        at = tl.program_id(0) * TILE + tl.arange(0, TILE)
        tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)

    x = torch.zeros(50, device=DEVICE)
    assert not launched_with(increment, (50 // 16,), (x, 50), {"TILE": 16}, {"TILE": 64})
    assert x.tolist() == [1] * 48 + [0] * 2


def test_source_that_is_not_followed_moves_nothing_and_says_what_it_was():
    @triton.jit
    def sorting(x, TILE: tl.constexpr):
        at = tl.program_id(0) * TILE + tl.arange(0, TILE)
        tl.store(x + at, tl.sort(tl.load(x + at)))

    tiles = tiles_of(sorting, torch.zeros(16), TILE=16)
    assert (tiles.movable, tiles.unfollowed) == ([], "`sort`")
