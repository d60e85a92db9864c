"""Reading a few tokens while a model loads, to learn something about its weights."""

from nosa_tune.attention.backend import Backend
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.engine.methods.method import Method
from nosa_tune.engine.overflow import LayerKernels
from nosa_tune.engine.wave import Wave
from nosa_tune.kernel_templates.selection.budget import Budget
from nosa_tune.kv_cache.storage import Layout, Storage
from nosa_tune.models.weights import Weights
from nosa_tune.utils.gpu import Gpu


def wave_of_references(weights: Weights, backend: Backend, budget: Budget, tokens: int) -> Wave:
    """Makes a wave of one new sequence in a 16-bit cache, which the references compute."""
    shape = weights.architecture
    dtype = weights.embedding.dtype
    device = weights.embedding.device
    plan = assemble(
        shape.workload(dtype, budget, 1, tokens), Gpu.of(device), Method(backend), offload=False
    )
    storage = Storage(Layout(shape.layers, shape.kv_heads, shape.head_dim, dtype, device), 1)
    storage.reserve([tokens])
    layer_kernels = LayerKernels(Kernels(plan, launch=False), shape.layers, device)
    return Wave(storage, range(1), [tokens], layer_kernels)
