"""Flags that several commands share, in groups.

A parameter whose type is a group stands for all of its flags.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nosa_tune.cli import common

if TYPE_CHECKING:
    import torch

    from nosa_tune.api.model import Model
    from nosa_tune.bench.prefill import Bench
    from nosa_tune.checkpoint.source import Source


@dataclass(frozen=True)
class Checkpoint:
    """Which model, in which number format, and where."""

    model: Annotated[
        str | None,
        Option(help="A hub id, a folder or a preset. Default: nosa-8b on a GPU, else tiny."),
    ] = None
    revision: Annotated[str | None, Option(help="A hub id's branch, tag or commit.")] = None
    indexer: Annotated[Path | None, Option(help="A file with SparDA's projections.")] = None
    rope_theta: Annotated[float | None, Option(help="Replaces the config's.")] = None
    dtype: Annotated[
        str | None, Option(help="bf16 (a GPU's default), fp16, or fp32 (the CPU's).")
    ] = None
    quantization: Annotated[str | None, Option(help="fp8: faster products, at some loss.")] = None
    attention_bits: Annotated[int, Option(help="8: queries and keys in 8 bits, at some loss.")] = 16
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None
    db: common.DbFlag = None

    def resolved(self) -> "tuple[Source, torch.dtype, torch.device]":
        from nosa_tune.api.loading import resolve

        return resolve(
            self.model,
            self.indexer,
            self.rope_theta,
            self.revision,
            self.quantization,
            self.attention_bits,
            self.dtype,
            self.device,
        )

    def bench(self, rows: Any, budget: Any, **options: Any) -> "Bench":
        from nosa_tune.bench.prefill import Bench

        source, dtype, device = self.resolved()
        return Bench.load(source, rows, budget, dtype, device, self.db, **options)


@dataclass(frozen=True)
class Loading(Checkpoint):
    """All of `load`'s options."""

    method: Annotated[
        str | None,
        Option(
            help=(
                "dense, sparse, infinigen, sparda, adaptive or module:Rule. Default: "
                "the model's own."
            )
        ),
    ] = None
    offload: Annotated[bool, Option(help="Keep K and V in pinned host memory.")] = False
    budget: common.BudgetFlag = None
    threshold: common.ThresholdFlag = None
    strict: common.StrictFlag = False

    def load(self) -> "Model":
        from nosa_tune.api.loading import load

        return load(**vars(replace(self, model=self.resolved()[0].name)))


@dataclass(frozen=True)
class Drawing:
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token.")] = None
    top_p: Annotated[
        float | None, Option(help="Draw from the likeliest tokens with this much probability.")
    ] = None
    top_k: Annotated[int | None, Option(help="Draw from so many of the likeliest tokens.")] = None
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, earlier tokens are less likely.")
    ] = None
    seed: Annotated[int | None, Option(help="Makes a sample repeat.")] = None

    def given(self) -> Any:
        return common.given(**vars(self))


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it, with one parameter for each flag."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: one.annotation
        for name, one in own.items()
        if dataclasses.is_dataclass(one.annotation)
    }

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        made = {
            name: kind(*(flags.pop(one.name) for one in fields(kind)))
            for name, kind in groups.items()
        }
        command(**made, **flags)

    shared = (
        one for kind in groups.values() for one in inspect.signature(kind).parameters.values()
    )
    parameters = [*(one for name, one in own.items() if name not in groups), *shared]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run
