"""An indexer: a file with SparDA's projections, as its trainer or `fit_indexer` writes one."""

import io
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from nosa_tune.checkpoint.files import FORECAST_NAMES, read_file, read_metadata
from nosa_tune.errors import CheckpointError
from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS
from nosa_tune.kernel_templates.selection.budget import Budget

SKETCH = "fitted_for"  # the key of `Weights.sketch()` in a file
MOST_DRIFT = 0.06  # between two sketches of a layer. Rounding to FP8 moves one by about 3%.


class Indexer(NamedTuple):
    projections: dict[str, Tensor]  # under their names in a checkpoint
    sparse_config: dict[str, Any] | None = None
    # The sketch of the weights that it was fitted to. The trainer's files have none.
    sketch: Tensor | None = None

    @classmethod
    def read(cls, path: Path) -> "Indexer":
        contents = read_file(path)
        state = contents.get("model_state_dict") or contents.get("state_dict") or contents
        projections = {
            "model.layers." + name.rpartition("layers.")[2]: tensor  # without any prefix
            for name, tensor in state.items()
            if str(name).endswith(FORECAST_NAMES)
        }
        if not projections:
            raise CheckpointError(
                f"{path} holds none of SparDA's projections (q_future_proj, q_curr_proj)"
            )
        if path.suffix == ".safetensors":
            return cls(projections, read_metadata(path, "sparse_config"), contents.get(SKETCH))
        return cls(projections, contents.get("sparse_config"), contents.get(SKETCH))

    @classmethod
    def of(cls, by_layer: list[Tensor], budget: Budget, sketch: Tensor) -> "Indexer":
        """Makes one from the projection that forecasts each layer.

        The last layer's own forecast is never used.
        """
        first, *later = by_layer
        projections = {"model.layers.0.self_attn.q_curr_proj.weight": first}
        for layer, projection in enumerate([*later, torch.zeros_like(first)]):
            projections[f"model.layers.{layer}.self_attn.q_future_proj.weight"] = projection
        sparse_config = {
            "topk": budget.total - budget.local,
            "window_size": budget.local * BLOCK_TOKENS,
            "select_blocks": budget.select,
            "init_blocks": budget.init,
        }
        return cls(projections, sparse_config, sketch)

    def as_bytes(self, suffix: str) -> bytes:
        """Serialises it for a file whose name has this suffix."""
        assert self.sketch is not None
        if suffix == ".safetensors":
            metadata = {"sparse_config": json.dumps(self.sparse_config)}
            return safetensors.torch.save(self.projections | {SKETCH: self.sketch}, metadata)
        file = io.BytesIO()
        contents = {
            "model_state_dict": self.projections,
            "sparse_config": self.sparse_config,
            SKETCH: self.sketch,
        }
        torch.save(contents, file)
        return file.getvalue()

    def suits(self, sketch: Tensor) -> bool:
        """Whether these may be the weights that it was fitted to, in any number format."""
        if self.sketch is None:
            return True
        if not isinstance(self.sketch, Tensor) or self.sketch.shape != sketch.shape:
            return False
        drift = (sketch - self.sketch).norm(dim=1)
        return not (drift > MOST_DRIFT * sketch.norm(dim=1)).any()
