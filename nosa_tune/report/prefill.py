"""One timed prefill, for the terminal."""

from typing import Any

from nosa_tune.checkpoint.source import RANDOM_NOTE
from nosa_tune.evaluation.agreement import Agreement
from nosa_tune.kernel_templates.workload import lossy_name


def print_prefill(result: dict[str, Any]) -> None:
    title = f"{result['model']}: {result['method']}"
    if result["offload"]:
        title += " with offload"
    title += f" on {result['gpu']}"
    lossy = lossy_name(result["quantization"], result["attention_bits"])
    if lossy:
        title += f", in {lossy}"
    if result["random_weights"]:
        title += f" ({RANDOM_NOTE})"
    print(title)
    prompts = zip(result["tokens"], result["next_tokens"], strict=True)
    for index, (count, tokens) in enumerate(prompts):
        shown = (
            f"{token['id'] if token['text'] is None else token['text']!r} "
            f"{token['probability']:.1%}"
            for token in tokens
        )
        print(f"prompt {index}, {count:,} tokens, next: {', '.join(shown)}")
    if result["agreement"]:
        print(f"picks: {Agreement(**result['agreement'])}")
    if result["threshold"] is not None:
        print(f"density: {result['density']:.1%} at a threshold of {result['threshold']:g}")
    stale = ", stale" if any(choice["stale"] for choice in result["plan"].values()) else ""
    print(
        f"{result['tokens_per_second']:,.0f} tok/s in {result['seconds']:.2f} s; plan: "
        f"{result['plan_source']}{stale}"
    )
