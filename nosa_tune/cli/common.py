"""The flags and the output that the commands share."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from nosa_tune.api.model import Model

JSON_FORMAT = 1

PromptFileFlag = Annotated[
    Path | None,
    Option(
        "--prompt-file",
        help='UTF-8 text, or .json or .jsonl with "text", "messages" or "input_ids".',
    ),
]
MethodsFlag = Annotated[
    str | None,
    Option(
        "--method",
        help="Some of dense,sparse,infinigen,sparda,adaptive,module:Rule. Default: the first four.",
    ),
]
LengthsFlag = Annotated[
    str | None, Option("--seqlen", help="Such as 32K,64K. Default: 32K to 128K on a GPU, else 512.")
]
OffloadsFlag = Annotated[
    bool | None,
    Option(
        "--offload/--no-offload",
        help="Keep K and V in pinned host memory. Default: as in the published table.",
    ),
]
BudgetsFlag = Annotated[
    list[str] | None,
    Option(
        "--budget",
        help="release, paper or total,select,local,init; may be repeated. Default: the model's.",
    ),
]
BudgetFlag = Annotated[
    str | None,
    Option("--budget", help="release, paper or total,select,local,init. Default: the model's."),
]
ThresholdFlag = Annotated[
    float | None,
    Option(
        "--threshold",
        help="For adaptive: a block is kept from this share of the best one's weight.",
    ),
]
BatchFlag = Annotated[
    int | None, Option("--batch", help="Sequences per call. Default: 4 on a GPU, else 1.")
]
DecodeFlag = Annotated[
    bool, Option("--decode", help="The steps that follow a prefill, and not the prefill.")
]
PoolFlag = Annotated[
    int | None,
    Option(
        "--pool-blocks",
        help="With offload: blocks on the GPU per layer and head. "
        "Default: twice the budget, if there is room.",
    ),
]
RevisionFlag = Annotated[str | None, Option("--revision", help="A hub id's branch, tag or commit.")]
RopeThetaFlag = Annotated[float | None, Option("--rope-theta", help="Replaces the config's.")]
DtypeFlag = Annotated[
    str | None, Option("--dtype", help="bf16 (a GPU's default), fp16, or fp32 (the CPU's).")
]
DeviceFlag = Annotated[str | None, Option("--device", help="cpu, cuda or cuda:N.")]
DbFlag = Annotated[
    Path | None,
    Option("--db", help="The database. Default: $NOSA_TUNE_DB, or in your data folder."),
]
StrictFlag = Annotated[
    bool, Option("--strict", help="Refuse any plan that was not tuned for this workload and GPU.")
]
TemplatesFlag = Annotated[
    list[str] | None,
    Option("--template", help="Your own as module:name, or a built-in one; may be repeated."),
]
SizesFlag = Annotated[
    list[str] | None,
    Option("--size", help="A template's own sizes, such as m=16K,n=4096; may be repeated."),
]
StopFlag = Annotated[
    list[str] | None, Option("--stop", help="Text that ends a sequence; may be repeated.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]


def given(**flags: Any) -> Any:
    """Picks the flags that the user has set, as options for a call."""
    return {name: value for name, value in flags.items() if value is not None}


def comma_list(text: str | None) -> list[str] | None:
    return None if text is None else [item for item in text.split(",") if item.strip()]


def named_sizes(text: str) -> dict[str, str]:
    named = (item.partition("=") for item in comma_list(text) or ())
    return {name.strip(): size for name, _, size in named}


def say_how_it_runs(model: "Model") -> None:
    from nosa_tune.checkpoint.source import RANDOM_NOTE

    lossy = model.engine.shape.lossy
    if lossy:
        print(f"{model.name} runs in {lossy}", file=sys.stderr)
    if model.random_weights:
        print(f"{model.name} has {RANDOM_NOTE}", file=sys.stderr)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps({"format": JSON_FORMAT} | document, indent=1, allow_nan=False))
