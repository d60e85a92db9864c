"""The published table: SparDA (arXiv 2606.04511), NOSA-8B on an H100 at batch 4."""

from nosa_tune.api.options import LENGTHS, Row
from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.engine.methods.method import Method
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS, STRIDE_TOKENS
from nosa_tune.kernel_templates.selection.budget import Budget

# Prefill at each of `LENGTHS`, with the paper's budget.
TOKENS_PER_SECOND: dict[Row, tuple[float, ...]] = {
    ("dense", False): (20438.9, 13701.0, 10244.1, 8118.0),
    ("sparse", False): (12896.5, 11418.0, 10514.7, 9832.5),
    ("sparse", True): (12778.3, 11359.2, 10448.5, 9805.2),
    ("infinigen", True): (12838.5, 11372.4, 10501.6, 9749.3),
    ("sparda", True): (13456.0, 12386.1, 11807.3, 11332.7),
}
# Decode after 128K tokens.
DECODE_TOKENS_PER_SECOND: dict[Row, float] = dict(
    zip(TOKENS_PER_SECOND, (108, 179, 173, 78, 219), strict=True)
)
# What cuBLAS sustains on NOSA-8B's products in bfloat16, at the card's power limit.
H100_FLOPS = 685e12


def published(row: Row, seqlen: int) -> float | None:
    return dict(zip(LENGTHS, TOKENS_PER_SECOND.get(row, ()), strict=False)).get(seqlen)


def flops_per_token(
    shape: Architecture, method: Method, budget: Budget, seqlen: int, density: float = 1
) -> dict[str, float]:
    """Counts all layers' FLOPs by stage, with one scoring pass. They give the floor."""
    q_width = shape.q_heads * shape.head_dim
    kv_width = shape.kv_heads * shape.head_dim
    covered = min(seqlen, budget.total * BLOCK_TOKENS) if method.selects else seqlen
    keys = covered - covered**2 / (2 * seqlen)
    tail = budget.tail * BLOCK_TOKENS * (1 - covered / seqlen)
    windows = (seqlen**2 - covered**2) / (2 * seqlen) / STRIDE_TOKENS
    # adaptive's runs are as far apart as windows, and it scores every token.
    if method.backend.threshold:
        windows = seqlen / 2 / STRIDE_TOKENS
    multiplies = {
        "gate_up": 2 * shape.hidden * shape.mlp,
        "other products": shape.hidden
        * (2 * q_width + (2 + method.forecasts) * kv_width + shape.mlp),
        "core": 2 * (keys * density - tail) * q_width,
        "tail": 2 * tail * q_width,
        "scoring": windows * (kv_width if method.forecasts else q_width),
    }
    return {stage: 2 * shape.layers * count for stage, count in multiplies.items()}
