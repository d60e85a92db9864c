"""The table that the commands search and time by default. On a GPU it is the published one's."""

from collections.abc import Sequence

import torch

from nosa_tune.engine.methods import METHODS, parse_method
from nosa_tune.utils.arguments import listed

Row = tuple[str, bool]  # a method, with offload or not

BATCH = 4
LENGTHS = (32768, 65536, 98304, 131072)


def default_lengths(device: torch.device) -> list[int]:
    return list(LENGTHS) if device.type == "cuda" else [512]


def table_rows(methods: Sequence[str] | None, offload: bool | None) -> list[Row]:
    """Every method by default, each with or without offload as is usual for it unless `offload` says."""
    chosen = METHODS.values() if methods is None else map(parse_method, listed(methods))
    rows = ((one.name, usual if offload is None else offload) for one in chosen for usual in one.usual_offloads)
    return list(dict.fromkeys(rows))
