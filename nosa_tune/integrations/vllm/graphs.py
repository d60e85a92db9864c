"""CUDA graphs for short prefills, in a model whose pages are ours.

By default vLLM replays a layer's products from a graph only for batches of up to 512 tokens. In a
batch a few times as long, the GPU still waits for the host, and our attention adds launches.
"""

from vllm.config import VllmConfig

from nosa_tune.kernel_templates.cache.view import BLOCK_TOKENS

# In a prefill of at most so many tokens and keys, the GPU would wait for the host's launches.
HOST_BOUND_TOKENS = 2560
# The ways in which a user can choose the graphs' sizes.
SIZE_SETTINGS = (
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
)


def capture_short_prefills(config: VllmConfig) -> None:
    """Asks vLLM for graphs of up to `HOST_BOUND_TOKENS`, unless the user has chosen the sizes.

    A batch is padded to the next size, so the sizes lie close together.
    """
    compilation = config.compilation_config
    if any(getattr(compilation, name) is not None for name in SIZE_SETTINGS):
        return
    most_tokens = min(HOST_BOUND_TOKENS, config.scheduler_config.max_num_batched_tokens)
    sizes = range(BLOCK_TOKENS, most_tokens + 1, BLOCK_TOKENS)
    compilation.prefill_cudagraph_capture_token_sizes = list(sizes)
