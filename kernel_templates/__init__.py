"""The kernel templates. Adding one takes a file and a line in `TEMPLATES`."""

from nosa_tune.kernel_templates.attention.block_tail import BlockTail
from nosa_tune.kernel_templates.attention.core import Core
from nosa_tune.kernel_templates.attention.dense import Dense
from nosa_tune.kernel_templates.attention.mixed import Mixed
from nosa_tune.kernel_templates.attention.per_token import PerToken, TokenTail
from nosa_tune.kernel_templates.cache.compress import Compress
from nosa_tune.kernel_templates.cache.rope_cis import RopeCis
from nosa_tune.kernel_templates.cache.transfer import GatherPages, StorePages
from nosa_tune.kernel_templates.decode.admit import Admit
from nosa_tune.kernel_templates.decode.append import Append
from nosa_tune.kernel_templates.decode.attention import StepAttention, StepDense
from nosa_tune.kernel_templates.decode.fetch import FetchPages
from nosa_tune.kernel_templates.decode.forecasts import StepForecast, StepSpeculation
from nosa_tune.kernel_templates.decode.query_scores import StepScores
from nosa_tune.kernel_templates.decode.selection import StepSelection
from nosa_tune.kernel_templates.linear.fp8_products import Fp8Down, Fp8GateUp, Fp8Output, Fp8Qkv
from nosa_tune.kernel_templates.linear.gate_up import GateUp
from nosa_tune.kernel_templates.linear.quantise import Fp8Norm, Fp8Quantise
from nosa_tune.kernel_templates.linear.rms_norm import RmsNorm
from nosa_tune.kernel_templates.linear.step_products import StepDown, StepGateUp, StepOutput, StepQkv
from nosa_tune.kernel_templates.selection.forecast import ForecastScores
from nosa_tune.kernel_templates.selection.picks import Selection
from nosa_tune.kernel_templates.selection.query import QueryScores
from nosa_tune.kernel_templates.template import Template, template_of
from nosa_tune.utils.fingerprint import settle_cache_keys

TEMPLATES: dict[str, Template] = {
    kind.name: template_of(kind)
    for kind in (
        RmsNorm,
        RopeCis,
        Compress,
        QueryScores,
        ForecastScores,
        Selection,
        BlockTail,
        TokenTail,
        Core,
        PerToken,
        Mixed,
        Dense,
        GateUp,
        Fp8Norm,
        Fp8Quantise,
        Fp8Qkv,
        Fp8Output,
        Fp8GateUp,
        Fp8Down,
        StorePages,
        GatherPages,
        Append,
        StepScores,
        StepForecast,
        StepSpeculation,
        StepSelection,
        Admit,
        FetchPages,
        StepAttention,
        StepDense,
        StepQkv,
        StepOutput,
        StepGateUp,
        StepDown,
    )
}
settle_cache_keys(__name__)
