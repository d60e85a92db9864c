"""A plugin for vLLM: `vllm serve MODEL --attention-backend NOSA_TUNE`.

vLLM calls `register` in each of its processes. That only names two classes, which are imported if they are asked for.
"""

from typing import Any

NAME = "NOSA_TUNE"


def register() -> Any:
    from vllm.model_executor.models import ModelRegistry
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if NAME not in AttentionBackendEnum.__members__ and hasattr(AttentionBackendEnum, "register"):
        member = AttentionBackendEnum.register(NAME, f"{__name__}.backend.NosaTuneBackend")
        member.__reduce_ex__ = lambda protocol: (register, ())  # a new process reads its config before its plugins
        ModelRegistry.register_model("SparseLlamaForCausalLM", f"{__name__}.nosa:NosaForCausalLM")
    return AttentionBackendEnum.__members__.get(NAME)
