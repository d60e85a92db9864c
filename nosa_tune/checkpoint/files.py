"""A checkpoint's files.

Nothing in them is ever run, and tensors are mapped, not read, until they are copied.
"""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from nosa_tune.errors import CheckpointError

FORECAST_NAMES = ("q_future_proj.weight", "q_curr_proj.weight")  # SparDA's projections
# In order of preference; each may be sharded.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
        yield
    except CheckpointError:
        raise
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    except pickle.UnpicklingError as error:
        cause = "is damaged, holds more than weights, or has the format from before PyTorch 1.6"
        raise CheckpointError(f"{path} {cause}, so it is not loaded") from error
    except OSError as error:
        raise CheckpointError(f"{path} is truncated or cannot be read: {error}") from error
    except Exception as error:  # an unpickler can raise anything
        first_line = str(error).partition("\n")[0]
        raise CheckpointError(f"{path} is truncated or damaged: {first_line}") from error


def read_text(path: Path) -> str:
    with _reading(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        document = json.loads(path.read_bytes())
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return document


def _numpy_array_types() -> list[Any]:
    """Lists what a pickled numpy array refers to, under numpy 1 and 2.

    SparDA's trainer stores its RNG state as one.
    """
    builders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}
    paths = [
        (builder, f"numpy.{core}.multiarray.{name}")
        for name, builder in builders.items()
        for core in ("core", "_core")
    ]
    return [*paths, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLefd"}]


def read_file(path: Path) -> dict[str, Any]:
    with _reading(path):
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_numpy_array_types()):
            contents = torch.load(
                path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} must hold a state dict")
    return contents


def read_weights(model: str, find: Callable[[str], Path | None]) -> dict[str, Tensor]:
    """Reads the first form of weights that `find` has a file for."""

    def shard(name: str) -> dict[str, Any]:
        path = find(name)
        if path is None:
            raise CheckpointError(f"{model}: {name} is missing")
        return read_file(path)

    for name in WEIGHT_FILES:
        whole = find(name)
        if whole:
            return read_file(whole)
        index = find(f"{name}.index.json")
        if index:
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict) or not all(
                isinstance(file, str) for file in files.values()
            ):
                raise CheckpointError(f"{index} needs a weight_map from tensors to files")
            shards = sorted(set(files.values()))
            with ThreadPoolExecutor(4) as threads:  # this downloads them side by side
                list(threads.map(find, shards))
            return {key: tensor for file in shards for key, tensor in shard(file).items()}
    raise CheckpointError(
        f"{model} has no weights here: neither {' nor '.join(WEIGHT_FILES)}, whole or sharded"
    )


def read_metadata(path: Path, key: str) -> Any:
    """Reads a JSON value from a safetensors file's header, or returns None."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(key, "null"))
