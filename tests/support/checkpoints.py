"""Small checkpoints on disk."""

import json

import torch
from safetensors.torch import save_file

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.files import FORECAST_NAMES
from nosa_tune.checkpoint.source import PRESETS
from nosa_tune.runtime.random_weights import random_weights
from tests.support.kernels import DEVICE, DTYPE

CONFIG = json.loads(PRESETS["tiny"].read_text())


def tiny_tensors():
    """The `tiny` preset's weights, and apart from them its SparDA projections."""
    named = random_weights(Architecture.from_config(CONFIG), DTYPE, DEVICE).named()
    named = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in named.items()}
    projections = {name: named.pop(name) for name in list(named) if name.endswith(FORECAST_NAMES)}
    return named, projections


def write(folder, tensors=None, form="model.safetensors", shards=1, **config):
    tensors = tiny_tensors()[0] if tensors is None else tensors
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config, indent=1))
    save = save_file if form.endswith(".safetensors") else torch.save
    files = {name: form if shards == 1 else form.replace(".", f"-{i % shards}.") for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    if shards > 1:
        (folder / f"{form}.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
