"""A checkpoint's files. Nothing in them is ever run, and tensors are mapped, not read, until they are copied."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from nosa_tune.errors import CheckpointError

FORECAST_NAMES = ("q_future_proj.weight", "q_curr_proj.weight")  # SparDA's projections
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may be sharded


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    try:
        yield
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path} is damaged or holds more than weights, so it is not loaded") from error
    except (OSError, ValueError, RuntimeError, EOFError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {str(error).partition(chr(10))[0]}") from error


def read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        document = json.loads(path.read_bytes())
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return document


def _numpy_array_types() -> list[Any]:
    """What a pickled numpy array refers to, under numpy 1 and 2. SparDA's trainer stores its RNG state as one."""
    builders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}
    paths = [
        (builder, f"numpy.{core}.multiarray.{name}") for name, builder in builders.items() for core in ("core", "_core")
    ]
    return [*paths, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLefd"}]


def read_file(path: Path) -> dict[str, Any]:
    with _reading(path):
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_numpy_array_types()):
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} must hold a state dict")
    return contents


def read_weights(folder: Path) -> dict[str, Tensor]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return read_file(folder / name)
        if (index := folder / f"{name}.index.json").exists():
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            return {key: tensor for shard in shards for key, tensor in read_file(folder / shard).items()}
    raise CheckpointError(f"{folder} has no weights: neither {' nor '.join(WEIGHT_FILES)}, whole or sharded")


def read_indexer(path: Path) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """SparDA's projections, with any prefix taken off their names, and the file's `sparse_config`."""
    contents = read_file(path)
    state = contents.get("model_state_dict") or contents.get("state_dict") or contents
    tensors = {
        "model.layers." + name.rpartition("layers.")[2]: tensor
        for name, tensor in state.items()
        if str(name).endswith(FORECAST_NAMES)
    }
    if not tensors:
        raise CheckpointError(f"{path} holds none of SparDA's projections (q_future_proj, q_curr_proj)")
    return tensors, contents.get("sparse_config")
