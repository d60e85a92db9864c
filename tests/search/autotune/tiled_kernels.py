"""Seeded kernels whose tile is free, or is not, for one of several reasons.

Each comes with a call of any length.
"""

import importlib.util
import random
import textwrap
from dataclasses import dataclass

import torch
import triton

from tests.support.kernels import DEVICE

FREE = ("masked", "loop", "softmax", "by lane", "helper", "block pointer", "flat", "reversed")
# Free only at lengths that the tile divides.
GUARDED = ("unmasked", "unmasked loop", "whole tiles only")
FIXED = (
    "scales",
    "loop of scales",
    "row",
    "buffer",
    "largest of each",
    "padding counts",
    "offset in tiles",
    "scan",
)
FIXED += ("decay", "diagonal", "ragged unmasked", "recurrence", "reshaped")
ROOM = 512  # elements beyond each length, which a kernel may touch as it is written
SIGNATURE = "x, out, side, lengths, n, first, TILE: tl.constexpr"

# `{length}` is an argument or lies in a tensor, and `{at}` and `{inside}` are spelt in several
# ways.
BODIES = {
    "masked": "at = {at}\ntl.store(out + at, 2 * tl.load(x + at, {inside}), {inside})",
    "helper": "at = {at}\ntl.store(out + at, doubled(x, at, {length}), {inside})",
    "unmasked": "at = {at}\ntl.store(out + at, 2 * tl.load(x + at))",
    "reversed": """
        piece = tl.num_programs(0) - 1 - tl.program_id(0)
        at = piece * TILE + tl.arange(0, TILE)
        tl.store(out + at, 2 * tl.load(x + at, {inside}), {inside})""",
    "flat": """
        pieces = tl.cdiv(n, TILE)
        at = tl.program_id(0) % pieces * TILE + tl.arange(0, TILE)
        row = tl.program_id(0) // pieces
        tl.store(out + row * n + at, row + tl.load(x + at, at < n), at < n)""",
    "block pointer": """
        source = tl.make_block_ptr(x, ({length},), (1,), (tl.program_id(0) * TILE,), (TILE,), (0,))
        to = tl.make_block_ptr(out, ({length},), (1,), (tl.program_id(0) * TILE,), (TILE,), (0,))
        tl.store(to, 2 * tl.load(source, boundary_check=(0,)), boundary_check=(0,))""",
    "scales": (
        "at = {at}\ntl.store(out + at, tl.load(side + tl.program_id(0)) * tl.load(x + at, "
        "{inside}), {inside})"
    ),
    "buffer": "at = {at}\ntl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, {inside}, 0.0)))",
    "largest of each": """
        at = {at}
        v = tl.load(x + at, {inside}, 0.0)
        tl.store(out + at, v - tl.max(v), {inside})""",
    "scan": "at = {at}\ntl.store(out + at, tl.cumsum(tl.load(x + at, {inside}, 0.0), 0), {inside})",
    "diagonal": """
        at = {at}
        v = tl.load(x + at, {inside}, 0.0)
        lower = tl.where(at[:, None] >= at[None, :], v[None, :], 0.0)
        tl.store(out + at, tl.sum(lower, 1), {inside})""",
    "offset in tiles": """
        piece = tl.program_id(0) + first
        at = piece * TILE + tl.arange(0, TILE)
        tl.store(out + at, 2 * tl.load(x + at, {inside}), {inside})""",
    "row": "at = tl.arange(0, TILE)\ntl.store(out + at, 2 * tl.load(x + at, {inside}), {inside})",
    "loop": (
        "total = 0.0\n{loop}\n    total += tl.sum(tl.load(x + at, {inside}, 0.0))\ntl.store(out, "
        "total)"
    ),
    "by lane": """
        total = tl.zeros([TILE], tl.float32)
        {loop}
            total += tl.load(x + at, {inside}, 0.0)
        tl.store(out, tl.sum(total))""",
    "softmax": """
        top = -float("inf")
        total = 0.0
        {loop}
            v = tl.load(x + at, {inside}, -float("inf"))
            higher = tl.maximum(top, tl.max(v))
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(v - higher))
            top = higher
        tl.store(out, top + tl.log(total))""",
    "unmasked loop": """
        for start in range(0, n, TILE):
            at = start + tl.arange(0, TILE)
            tl.store(out + at, 2 * tl.load(x + at))""",
    "whole tiles only": """
        for piece in range(n // TILE):
            at = piece * TILE + tl.arange(0, TILE)
            tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)""",
    "ragged unmasked": """
        for piece in range(tl.load(lengths) // TILE):
            at = piece * TILE + tl.arange(0, TILE)
            tl.store(out + at, 2 * tl.load(x + at))""",
    "recurrence": """
        for start in range(0, n, TILE):
            at = start + tl.arange(0, TILE)
            tl.store(out + 32 + at, tl.load(out + at, at < n) + tl.load(x + at, at < n), at < n)
            tl.debug_barrier()""",
    "reshaped": """
        at = {at}
        pairs = tl.load(x + at[:, None] + tl.arange(0, 2)[None, :], (at < n)[:, None], 0.0)
        tl.store(out + at, tl.sum(tl.reshape(pairs, (2, TILE)), 0), at < n)""",
    "padding counts": """
        total = 0.0
        for start in range(0, tl.load(lengths), TILE):
            at = start + tl.arange(0, TILE)
            total += tl.sum(tl.exp(tl.load(x + at, at < tl.load(lengths), 0.0)))
        tl.store(out, total)""",
    "loop of scales": """
        total = 0.0
        {loop}
            total += tl.load(side) * tl.sum(tl.load(x + at, {inside}, 0.0))
            side += 1
        tl.store(out, total)""",
    "decay": """
        total = 0.0
        {loop}
            total = total / 2 + tl.sum(tl.load(x + at, {inside}, 0.0))
        tl.store(out, total)""",
}
POSITIONS = [
    "tl.program_id(0) * TILE + tl.arange(0, TILE)",
    "tl.arange(0, TILE) + TILE * tl.program_id(axis=0)",
]
MASKS = ["at < {length}", "{length} > at", "at <= {length} - 1", "({length} - at > 0) & (at >= 0)"]
LOOPS = [
    "for start in range(0, {length}, TILE):\n    at = start + tl.arange(0, TILE)",
    "for piece in range(tl.cdiv({length}, TILE)):\n    at = piece * TILE + tl.arange(0, TILE)",
    "for piece in tl.range(0, ({length} + TILE - 1) // TILE):\n    at = tl.arange(0, "
    "TILE) + TILE * piece",
]
MODULE = """import triton
import triton.language as tl


@triton.jit
def doubled(x, at, length):
    return 2 * tl.load(x + at, at < length)


@triton.jit
def kernel({signature}):
{body}
"""


@dataclass
class Generated:
    kind: str
    kernel: object
    tile: int
    has_a_grid_function: bool

    def arguments(self, n, seed=0):
        drawn = torch.Generator().manual_seed(seed)
        x, side = (torch.randn(n + ROOM, generator=drawn).to(DEVICE) for _ in range(2))
        return (
            x,
            torch.zeros(3 * n + ROOM, device=DEVICE),
            side,
            torch.tensor([n], device=DEVICE),
            n,
            1,
        )

    def grid(self, n):
        has_one_program = "program_id" not in BODIES[self.kind] and "{at}" not in BODIES[self.kind]
        rows = 3 if self.kind == "flat" else 1
        if self.has_a_grid_function:
            return lambda meta: (1 if has_one_program else rows * triton.cdiv(n, meta["TILE"]),)
        return (1 if has_one_program else rows * triton.cdiv(n, self.tile),)


def generate(kind, seed, folder):
    chance = random.Random(f"{kind} {seed}")
    length = chance.choice(["n", "tl.load(lengths)"])
    spellings = {"at": POSITIONS, "inside": MASKS, "loop": LOOPS}
    parts = {
        name: chance.choice(choices).format(length=length) for name, choices in spellings.items()
    }
    body = textwrap.dedent(BODIES[kind]).strip().format(length=length, **parts)

    path = folder / f"{kind.replace(' ', '_')}_{seed}.py"
    path.write_text(MODULE.format(signature=SIGNATURE, body=textwrap.indent(body, "    ")))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return Generated(kind, module.kernel, chance.choice([16, 32]), chance.random() < 0.3)
