"""The flags and the output that the commands share."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from nosa_tune.api.model import Model

JSON_FORMAT = 1

ModelFlag = Annotated[
    str | None, Option("--model", help="A hub id, a folder or a preset. Default: nosa-8b on a GPU, else tiny.")
]
RevisionFlag = Annotated[str | None, Option("--revision", help="A hub id's branch, tag or commit.")]
PromptFileFlag = Annotated[
    Path | None, Option("--prompt-file", help='UTF-8 text, or .json or .jsonl with "text", "messages" or "input_ids".')
]
MethodFlag = Annotated[
    str | None,
    Option("--method", help="dense, sparse, infinigen, sparda or module:Rule. Default: the model's own."),
]
OffloadFlag = Annotated[bool, Option("--offload/--no-offload", help="Keep K and V in pinned host memory.")]
MethodsFlag = Annotated[
    str | None,
    Option("--method", help="Some of dense,sparse,infinigen,sparda,module:Rule. Default: the four."),
]
LengthsFlag = Annotated[
    str | None, Option("--seqlen", help="Such as 32K,64K. Default: 32K to 128K on a GPU, else 512.")
]
OffloadsFlag = Annotated[
    bool | None,
    Option("--offload/--no-offload", help="Keep K and V in pinned host memory. Default: as in the published table."),
]
BudgetsFlag = Annotated[
    list[str] | None,
    Option("--budget", help="release, paper or total,select,local,init; may be repeated. Default: the model's."),
]
BudgetFlag = Annotated[
    str | None, Option("--budget", help="release, paper or total,select,local,init. Default: the model's.")
]
BatchFlag = Annotated[int | None, Option("--batch", help="Sequences per call. Default: 4 on a GPU, else 1.")]
DecodeFlag = Annotated[bool, Option("--decode", help="The steps that follow a prefill, and not the prefill.")]
PoolFlag = Annotated[
    int | None, Option("--pool-blocks", help="With offload: blocks on the GPU per layer and head. Default: the budget.")
]
DtypeFlag = Annotated[str | None, Option("--dtype", help="bf16 (a GPU's default), fp16, or fp32 (the CPU's).")]
QuantizationFlag = Annotated[str | None, Option("--quantization", help="fp8: faster products, at some loss.")]
DeviceFlag = Annotated[str | None, Option("--device", help="cpu, cuda or cuda:N.")]
IndexerFlag = Annotated[Path | None, Option("--indexer", help="A file with SparDA's projections.")]
RopeThetaFlag = Annotated[float | None, Option("--rope-theta", help="Replaces the config's.")]
DbFlag = Annotated[Path | None, Option("--db", help="The database. Default: $NOSA_TUNE_DB, or in your data folder.")]
StrictFlag = Annotated[bool, Option("--strict", help="Refuse any plan that was not tuned for this workload and GPU.")]
TemplatesFlag = Annotated[
    list[str] | None, Option("--template", help="Your own as module:name, or a built-in one; may be repeated.")
]
TemperatureFlag = Annotated[float | None, Option("--temperature", help="0 takes the likeliest token.")]
TopPFlag = Annotated[
    float | None, Option("--top-p", help="Draw from the likeliest tokens with this much of the probability.")
]
TopKFlag = Annotated[int | None, Option("--top-k", help="Draw from so many of the likeliest tokens.")]
PenaltyFlag = Annotated[
    float | None, Option("--repetition-penalty", help="Above 1, tokens that have come before are less likely.")
]
StopFlag = Annotated[list[str] | None, Option("--stop", help="Text that ends a sequence; may be repeated.")]
SampleSeedFlag = Annotated[int | None, Option("--seed", help="Makes a sample repeat.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]


def given(**flags: Any) -> Any:
    """Those that the user has set, as options for a call."""
    return {name: value for name, value in flags.items() if value is not None}


def comma_list(text: str | None) -> list[str] | None:
    return None if text is None else [item for item in text.split(",") if item.strip()]


def say_how_it_runs(model: "Model") -> None:
    from nosa_tune.checkpoint.source import RANDOM_NOTE

    if model.quantization:
        print(f"{model.name} runs in {model.quantization}", file=sys.stderr)
    if model.random_weights:
        print(f"{model.name} has {RANDOM_NOTE}", file=sys.stderr)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps({"format": JSON_FORMAT} | document, indent=1, allow_nan=False))
