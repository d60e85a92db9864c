"""Small checkpoints on disk."""

import json
from itertools import pairwise

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nosa_tune.checkpoint.architecture import Architecture
from nosa_tune.checkpoint.files import FORECAST_NAMES
from nosa_tune.checkpoint.source import PRESETS
from nosa_tune.models.random_weights import random_weights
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
    files = {
        name: form if shards == 1 else form.replace(".", f"-{i % shards}.")
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save(
            {name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file
        )
    if shards > 1:
        (folder / f"{form}.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
END, START, STOP, THINK = 256, 257, 258, 259


def byte_tokenizer():
    """A token for each byte, then three special ones and an ordinary added one."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def chatty(folder, template=CHATML, script="", generation=None, **settings):
    """A Llama with that tokenizer, and transformers' model of it.

    Each token of a `script` leads to the next.
    """
    import transformers

    tokenizer = byte_tokenizer()
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.LlamaConfig(
        **sizes, vocab_size=264, initializer_range=0.1, bos_token_id=None, eos_token_id=END
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    if ids := tokenizer.encode(script).ids:
        for linear in (
            model.model.layers[0].self_attn.o_proj,
            model.model.layers[0].mlp.down_proj,
            model.lm_head,
        ):
            linear.weight.zero_()
        for now, then in pairwise(ids):
            model.lm_head.weight[then] += model.model.embed_tokens.weight[now]
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template} | settings)
    )
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": END} | (generation or {}))
    )
    return model
