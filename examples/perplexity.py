"""Perplexity of a plain Llama on a long text, dense and at a few budgets: python examples/perplexity.py"""

from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

import nosa_tune

MODEL, LENGTH, SCORED = "HuggingFaceTB/SmolLM2-135M-Instruct", 8192, 2048

text = topics["specialnames"]  # "Special method names", from the Python language reference
ids = torch.tensor([Tokenizer.from_pretrained(MODEL).encode(text).ids[:LENGTH]])
for method, budget in [("dense", None), ("sparse", "release"), ("sparse", "32,2,8,1"), ("sparse", "16,2,4,1")]:
    model = nosa_tune.load(MODEL, method=method, budget=budget)
    logits = model.prefill(ids[:, :-1], logits_to_keep=SCORED).logits[0].cpu()
    loss = torch.nn.functional.cross_entropy(logits, ids[0, -SCORED:])
    print(
        f"{method} {model.budget if budget else ''}: {loss.exp():.3f} over the last {SCORED} of {ids.shape[1]} tokens"
    )
