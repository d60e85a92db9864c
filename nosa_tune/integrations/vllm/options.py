"""Our options in `--additional-config`, and the back end that they imply."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import vllm

from nosa_tune.attention.adaptive import AdaptiveBackend
from nosa_tune.attention.backend import Backend
from nosa_tune.engine.methods import parse_attention
from nosa_tune.errors import InputError
from nosa_tune.integrations.vllm import KEY, NAME, has_options, register
from nosa_tune.utils.arguments import checked_options

VERSION = "0.36."
EXAMPLE = """--additional-config '{"nosa_tune": {"method": "adaptive"}}'"""


def refusal(feature: str) -> InputError:
    return InputError(f"nosa-tune's attention in vLLM does not support {feature}")


class PluginOptions(msgspec.Struct, forbid_unknown_fields=True):
    method: str | None = None
    budget: str | None = None
    threshold: float | None = None
    db: str | None = None
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] | None = None

    @classmethod
    def of(cls, holder: Any) -> "PluginOptions":
        """Reads the options from vLLM's arguments, or from its config."""
        if not vllm.__version__.startswith(VERSION):
            raise refusal(f"vLLM {vllm.__version__}, only {VERSION}x")
        given = holder.additional_config[KEY] if has_options(holder) else {}
        if not isinstance(given, dict):
            raise InputError(f"nosa-tune's options must be an object, as in {EXAMPLE}")
        return checked_options(cls, given)

    @property
    def backend(self) -> Backend:
        return parse_attention(self.method, self.threshold)

    @property
    def stands_in_front(self) -> bool:
        """Whether vLLM's own back end keeps the cache. It can if the method's decode is dense."""
        return isinstance(self.backend, AdaptiveBackend)


def choose_back_end(engine_args: Any) -> None:
    """Edits vLLM's arguments, before it has drawn any conclusion from them.

    To stand in front, we withdraw our own name, so that vLLM chooses as it would without us. Any
    other method needs our back end, whether or not that was named.
    """
    options = PluginOptions.of(engine_args)
    attention_config = engine_args.attention_config
    chosen = engine_args.attention_backend or attention_config.backend
    name = str(getattr(chosen, "name", chosen or "auto")).upper()
    if name not in (NAME, "AUTO"):
        if not options.stands_in_front:
            raise refusal(f"the method {options.backend.name} with --attention-backend {name}")
        return
    engine_args.attention_backend = None
    engine_args.attention_config = replace(
        attention_config, backend=None if options.stands_in_front else register()
    )
