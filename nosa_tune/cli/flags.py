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
    from nosa_tune.checkpoint.source import Source
    from nosa_tune.evaluation.prefill import Bench


@dataclass(frozen=True)
class Checkpoint:
    """Which model, in which number format, and where."""

    model: Annotated[
        str | None,
        Option(help="A hub id, a folder or a preset. Default: nosa-8b on a GPU, else tiny."),
    ] = None
    revision: common.RevisionFlag = None
    indexer: Annotated[Path | None, Option(help="A file with SparDA's projections.")] = None
    rope_theta: common.RopeThetaFlag = None
    dtype: common.DtypeFlag = None
    quantization: Annotated[str | None, Option(help="fp8: faster products, at some loss.")] = None
    attention_bits: Annotated[int, Option(help="8: a smaller cache, at some loss.")] = 16
    device: common.DeviceFlag = None
    db: common.DbFlag = None

    def resolved(self) -> "tuple[Source, torch.dtype, torch.device]":
        from nosa_tune.api.loading import resolve

        return resolve(
            self.model,
            indexer=self.indexer,
            rope_theta=self.rope_theta,
            revision=self.revision,
            quantization=self.quantization,
            attention_bits=self.attention_bits,
            dtype=self.dtype,
            device=self.device,
        )

    def bench(self, rows: Any, budget: Any, **options: Any) -> "Bench":
        from nosa_tune.evaluation.prefill import Bench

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
class SamplingFlags:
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
    """Makes the command as Typer needs it, with one parameter for each flag."""
    groups: dict[str, Any] = {}
    own_parameters = []
    group_parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            group_parameters += inspect.signature(groups[name]).parameters.values()
        else:
            own_parameters.append(parameter)

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(*(flags.pop(field.name) for field in fields(group)))
        command(**flags)

    parameters = [*own_parameters, *group_parameters]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
