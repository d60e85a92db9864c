"""One attention layer, which holds no state.

The engine, the operator, transformers and vLLM all call it.
"""

from nosa_tune.attention.adaptive import AdaptiveBackend
from nosa_tune.attention.dense import DenseBackend
from nosa_tune.attention.scorers import ForecastScorer, QueryScorer
from nosa_tune.attention.sparse import SparseBackend

DENSE = DenseBackend()
SPARSE = SparseBackend("sparse", QueryScorer())
ADAPTIVE = AdaptiveBackend()
SPARDA = SparseBackend("sparda", ForecastScorer(), "sparda_schedule")
