"""A plugin for vLLM: `vllm serve MODEL --attention-backend NOSA_TUNE`.

It has two ways in. `adaptive` stands in front of vLLM's own attention (the package `front`). The
other methods keep their own pages in the cache, so they replace that attention (`backend`).

vLLM calls `register` in each of its processes. Nothing else of ours is imported until it is asked
for.
"""

from collections.abc import Callable
from typing import Any

import wrapt

NAME = "NOSA_TUNE"
KEY = "nosa_tune"  # in --additional-config
NOSA_ARCHITECTURE = "SparseLlamaForCausalLM"


def register() -> Any:
    from vllm.model_executor.models import ModelRegistry
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if NAME not in AttentionBackendEnum.__members__ and hasattr(AttentionBackendEnum, "register"):
        member = AttentionBackendEnum.register(NAME, f"{__name__}.backend.NosaTuneBackend")
        # A new process reads its config before its plugins.
        member.__reduce_ex__ = lambda protocol: (register, ())
        ModelRegistry.register_model(NOSA_ARCHITECTURE, f"{__name__}.nosa:NosaForCausalLM")
        _wrap_when_imported(
            "vllm.engine.arg_utils", "EngineArgs.create_engine_config", _create_engine_config
        )
        _wrap_when_imported(
            "vllm.config.vllm", "VllmConfig.try_verify_and_update_config", _update_config
        )
        _wrap_when_imported("vllm.v1.worker.gpu_worker", "Worker.load_model", _load_model)
    return AttentionBackendEnum.__members__.get(NAME)


def has_options(holder: Any) -> bool:
    """Whether vLLM's arguments, or its config, have any options for us."""
    return isinstance(holder.additional_config, dict) and KEY in holder.additional_config


def _wrap_when_imported(module_name: str, method: str, wrapper: Callable[..., Any]) -> None:
    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, method, wrapper), module_name
    )


def _create_engine_config(
    create: Callable[..., Any], engine_args: Any, arguments: Any, keywords: Any
) -> Any:
    if has_options(engine_args):
        from nosa_tune.integrations.vllm.options import choose_back_end

        choose_back_end(engine_args)
    return create(*arguments, **keywords)


def _update_config(update: Callable[..., None], config: Any, arguments: Any, keywords: Any) -> None:
    """vLLM calls this so that a model can change the defaults."""
    update(*arguments, **keywords)
    is_nosa = getattr(config.model_config, "architecture", None) == NOSA_ARCHITECTURE
    names_us = getattr(config.attention_config.backend, "name", None) == NAME
    if is_nosa or names_us:
        from nosa_tune.integrations.vllm.graphs import capture_short_prefills

        capture_short_prefills(config)


def _load_model(load: Callable[..., None], worker: Any, arguments: Any, keywords: Any) -> None:
    load(*arguments, **keywords)
    if has_options(worker.vllm_config):
        from nosa_tune.integrations.vllm.loaded import adapt_layers

        adapt_layers(worker.vllm_config, worker.device, worker.model_runner)
