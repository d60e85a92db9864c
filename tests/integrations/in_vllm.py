"""What `test_vllm.py` runs in processes of their own, since importing vLLM changes PyTorch's
settings.

All of it is vLLM's own code but for the scheduler, whose batches the tests make up.
"""

import os
import pickle
import warnings
import weakref
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheTensor, create_kv_cache_views

from examples.quest import Quest
from nosa_tune.attention import adaptive
from nosa_tune.errors import InputError
from nosa_tune.integrations.vllm import register
from nosa_tune.integrations.vllm.backend import NosaTuneBackend, make_room_for_summaries
from nosa_tune.integrations.vllm.pages import values_per_token
from nosa_tune.integrations.vllm.settings import Settings
from nosa_tune.kernel_templates.linear.gate_up import GateUp, GateUpConfig
from nosa_tune.kernel_templates.selection.threshold import Floor
from nosa_tune.search.core.checking import relative_error
from nosa_tune.search.core.compiler.compiling import compile_only
from nosa_tune.utils.gpu import Gpu
from nosa_tune.utils.launches import intercepting
from tests.support import interpreter, oracle
from tests.support.kernels import SMALL, random_inputs
from tests.support.records import H100

interpreter.patch_once_a_launch()
CPU, PHYSICAL_BLOCKS = torch.device("cpu"), 40


def configured(folder, asked=None, **options):
    usual = {
        "attention_backend": "NOSA_TUNE",
        "dtype": "float16",
        "max_model_len": 1024,
        "max_num_seqs": 8,
    }
    extra = {"nosa_tune": asked} if asked is not None else {}
    arguments = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        additional_config=extra,
        **usual | options,
    )
    # Which it asks for on a CPU, for kernels of its own.
    with mock.patch("vllm.triton_utils.HAS_TRITON", new=True):
        return arguments.create_engine_config()


def settings(folder, asked, options):
    chosen = Settings.of(configured(folder, asked, **options))
    return chosen.backend.name, str(chosen.workload.budget), chosen.rope is not None


def graphed_prefills(folder, asked, options):
    """The sizes as vLLM resolves them where it has graphs, which on a CPU it has not."""
    config = configured(folder, asked, **options)
    config.model_config.enforce_eager = False
    compilation = config.compilation_config
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    compilation.cudagraph_capture_sizes = None
    compilation.max_cudagraph_capture_size = None
    config._set_cudagraph_sizes()
    return (
        compilation.prefill_cudagraph_capture_token_sizes,
        compilation.decode_cudagraph_capture_request_sizes,
    )


class Server:
    """A cache full of NaN, and the builder."""

    def __init__(self, config, kv_heads, layers=1, layout=0, back_end=NosaTuneBackend):
        plain = AttentionSpec(
            block_size=64, num_kv_heads=kv_heads, head_size=64, dtype=torch.float16
        )
        spec, layout = (
            back_end.customize_spec(plain),
            NosaTuneBackend.supported_kv_cache_layouts()[layout],
        )
        page = spec.page_size_bytes
        strides = (
            (PHYSICAL_BLOCKS * page, page) if layout.is_layer_compact else (page, layers * page)
        )
        tensor = KVCacheTensor(layers * PHYSICAL_BLOCKS * page, [""] * layers, *strides)
        self.caches = create_kv_cache_views(
            torch.full([tensor.size], -1, dtype=torch.int8), spec, PHYSICAL_BLOCKS, layout, tensor
        )
        self.builder = NosaTuneBackend.get_builder_cls()(spec, [], config, CPU)

    def describe(self, requests, padding=0):
        """Each request is its physical blocks, and its first and last new position.

        Padding has stale physical blocks, as it may.
        """
        requests = [*requests, *[(requests[0][0], 0, 0)] * padding]
        table = torch.tensor(
            [
                [*physical_blocks, *[0] * (16 - len(physical_blocks))]
                for physical_blocks, _, _ in requests
            ],
            dtype=torch.int32,
        )
        counts, lengths = (
            [stop - start for _, start, stop in requests],
            [stop for *_, stop in requests],
        )
        edges, lengths = (
            torch.tensor([0, *counts]).cumsum(0).int(),
            torch.tensor(lengths, dtype=torch.int32),
        )
        common = CommonAttentionMetadata(
            edges,
            edges,
            lengths,
            len(requests),
            sum(counts) + padding,
            max(counts),
            int(lengths.max()),
            table,
            slot_mapping=None,
            seq_lens_cpu_upper_bound=lengths,
        )
        return self.builder.build(0, common)


def quests_scores(q, k):
    """[kv_heads, queries, blocks]"""
    blocks = (
        torch.nn.functional.pad(k, (0, 0, 0, 0, 0, -len(k) % 64))
        .unflatten(0, (-1, 64))
        .permute(2, 0, 1, 3)
    )
    summaries = Quest().summarise(blocks.flatten(0, 1)).unflatten(0, blocks.shape[:2])
    return Quest().score(q.unflatten(1, (2, -1)).transpose(0, 1), summaries)


def errors_against_the_oracle(folder, method, layout):
    """Of each request's output in each batch.

    In the second layout, a prefill's table holds just one request.
    """
    adapts = method == "adaptive"
    adaptive.FLOOR = Floor(local=1, highest=1, least_peak=1, first_selecting=0)
    config = configured(
        folder, {"method": method, "budget": str(SMALL)} | ({"threshold": 1} if adapts else {})
    )
    budget = SMALL.by_query_only()
    with set_current_vllm_config(config):
        layer = NosaTuneBackend.get_impl_cls()(8, 64, 64**-0.5, 2)
    attention = SimpleNamespace(impl=layer, attn_backend=NosaTuneBackend)
    make_room_for_summaries(attention)
    with mock.patch.object(Settings, "most_entries", 9 if layout else 100):
        server = Server(config, 2, layers=2, layout=layout, back_end=attention.attn_backend)
    texts = {name: random_inputs(530, dtype=torch.float16, seed=ord(name))[:3] for name in "abc"}
    for ours, theirs in zip(texts["b"], texts["a"], strict=True):
        ours[:448] = theirs[:448]
    shuffled = (
        1 + torch.randperm(PHYSICAL_BLOCKS - 1, generator=torch.Generator().manual_seed(0))
    ).tolist()
    physical_blocks = {
        "a": shuffled[:9],
        "b": [*shuffled[:7], *shuffled[9:11]],
        "c": shuffled[8::-1],
    }
    batches = [
        [("a", 0, 400)],
        # A prefix hit, on a block that is filled in this very batch.
        [("b", 448, 462), ("a", 400, 510)],
        [("a", 510, 511), ("b", 462, 511)],  # mixed
        [("a", 511, 512), ("b", 511, 512), None],  # padded, as in a graph
        [("b", 512, 513), ("a", 512, 513), None, None],
        [("c", 0, 1)],  # in the first one's blocks
        [("c", 1, 79)],
        [("c", 79, 80)],
    ]
    errors = []
    for batch in batches:
        real, padding = list(filter(None, batch)), batch.count(None)
        fused = torch.cat(
            [torch.cat([x[start:stop] for x in texts[name]], 1) for name, start, stop in real]
        )
        q, k, v = torch.nn.functional.pad(fused, (0, 0, 0, 0, 0, padding)).split([8, 2, 2], 1)
        described = server.describe(
            [(physical_blocks[name], start, stop) for name, start, stop in real], padding
        )
        out = layer.forward(
            None, q, k, v, server.caches[1], described, torch.empty(q.shape, dtype=q.dtype)
        )
        assert out.isfinite().all()
        for (name, start, stop), got in zip(
            real, out.split([*(b - a for _, a, b in real), padding]), strict=False
        ):
            (q, k, v), rows = (x[:stop].float() for x in texts[name]), torch.arange(start, stop)
            scores = (
                quests_scores(q[rows], k)
                if ":" in method
                else oracle.query_scores(q[rows], k, rows)
            )
            picked = oracle.select(scores, 0 * k[..., 0], rows, budget)
            picked = oracle.keep(q[rows], k, rows, 1, *adaptive.FLOOR) if adapts else picked
            want = oracle.attend(q[rows], k, v, 0 * k[..., 0], picked | (method == "dense"), rows)
            errors.append(relative_error(got, want))
    assert server.caches[0].isnan().all()
    return errors


def nosa_logits(folder, ids, rank, ranks):
    """At every position: from two chunks of prefill, and then from steps."""
    config = configured(folder, attention_backend=None, tensor_parallel_size=ranks)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.float16), torch.no_grad():
        init_distributed_environment(ranks, rank, f"file://{folder}/ranks-{ranks}", rank, "gloo")
        initialize_model_parallel(ranks)
        model = initialize_model(config)
        model.load_weights(load_file(folder / "model.safetensors").items())
        process_weights_after_loading(model, config.model_config, CPU)
        layers = config.compilation_config.static_forward_context
        server, logits = Server(config, 2 // ranks, len(layers)), []
        for layer, cache in zip(layers.values(), server.caches, strict=True):
            layer.kv_cache = cache
        for start, stop in pairwise([0, 300, *range(len(ids) - 2, len(ids) + 1)]):
            described = server.describe([(range(20, 4, -1), start, stop)])
            with set_forward_context(dict.fromkeys(layers, described), config, slot_mapping={}):
                logits.append(
                    model.compute_logits(
                        model(torch.tensor(ids[start:stop]), torch.arange(start, stop))
                    )
                )
    return torch.cat(logits).float().numpy()


def tuned_mlps_outcomes(folder):
    """For each case, its error against vLLM's own MLP, and the kernels that it launched."""
    from nosa_tune.integrations.vllm import mlp, nosa

    config = configured(folder, attention_backend=None)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.float16), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        initialize_model_parallel(1)
        with mock.patch.object(nosa, "current_platform", SimpleNamespace(is_cuda=lambda: True)):
            ours = nosa.NosaDecoderLayer(config, "model.layers.0").mlp
        torch.manual_seed(0)
        for projection in ours.gate_up_proj, ours.down_proj:
            projection.weight.normal_(std=projection.input_size**-0.5)
            projection.cpu_linear = torch.nn.functional.linear
        x = torch.randn(mlp.LEAST_TOKENS, ours.gate_up_proj.input_size)

        def outcome(module, tokens):
            with (
                mock.patch.object(mlp, "_tuned_config", return_value=GateUpConfig("triton")),
                mock.patch.object(
                    GateUp, "launch", autospec=True, side_effect=GateUp.launch
                ) as spy,
            ):
                got = module(x[:tokens])
            want = mlp.LlamaMLP.forward(ours, x[:tokens])
            return relative_error(got, want), [call.args[1].product for call in spy.call_args_list]

        compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
        outcomes = {"long": outcome(compiled, len(x)), "short": outcome(compiled, 5)}
        ours.gate_up_proj.bias = torch.nn.Parameter(torch.ones(len(ours.gate_up_proj.weight)))
        outcomes["biased"] = outcome(ours, 5)
        ours.gate_up_proj.bias = None
        ours.gate_up_proj = torch.nn.Sequential(ours.gate_up_proj)
        outcomes["wrapped, as for LoRA"] = outcome(ours, 5)
    return outcomes


def mlps_product_on_an_h100():
    from nosa_tune.integrations.vllm import mlp

    with mock.patch.object(Gpu, "of", return_value=H100):
        return mlp._tuned_config(16384, 4096, torch.bfloat16, CPU, None).product


def equal_chunks(requests, tokens, cached, table_width):
    """vLLM's description of requests that each have so many new tokens after `cached` others."""
    edges = tokens * torch.arange(requests + 1, dtype=torch.int32)
    lengths = cached + edges.diff()
    return CommonAttentionMetadata(
        query_start_loc=edges,
        query_start_loc_cpu=edges,
        seq_lens=lengths,
        num_reqs=requests,
        num_actual_tokens=requests * tokens,
        max_query_len=tokens,
        max_seq_len=cached + tokens,
        block_table_tensor=torch.empty(requests, table_width, dtype=torch.int32, device="meta"),
        slot_mapping=None,
        seq_lens_cpu_upper_bound=lengths,
    )


def launched_for_a_prompt(folder, length):
    """The names of the kernels that one of NOSA-8B's layers launches on an H100."""
    config = configured(folder, dtype="bfloat16", max_model_len=20000)
    cache = torch.empty(80, 2, 64, values_per_token(128), dtype=torch.bfloat16, device="meta")
    q, k, v, out = (cache.new_empty(length, heads, 128) for heads in (32, 2, 2, 32))
    common = equal_chunks(requests=1, tokens=length, cached=0, table_width=313)
    names = []
    with (
        set_current_vllm_config(config),
        launching_nothing_on_an_h100(),
        intercepting(lambda _, kernel, *arguments, **options: names.append(kernel.__name__)),
    ):
        layer = NosaTuneBackend.get_impl_cls()(32, 128, 128**-0.5, 2)
        builder = NosaTuneBackend.get_builder_cls()(None, [], config, cache.device)
        layer.forward(None, q, k, v, cache, builder.build(0, common), out)
    return names


def compiled_for_an_h100(folder):
    """The kernels that start-up compiles, and those that real batches then launch."""
    config = configured(folder, dtype="bfloat16", max_model_len=20000)
    with (
        mock.patch.object(Gpu, "of", return_value=H100),
        mock.patch("nosa_tune.dispatch.kernels.launches_kernels"),
    ):
        builder = NosaTuneBackend.get_builder_cls()(None, [], config, CPU)
        with (
            compile_only(90) as ahead,
            mock.patch("nosa_tune.integrations.vllm.metadata.compiling"),
        ):
            builder._compile_ahead()
    return {kernel.name for kernel in ahead}


def with_other_version(folder):
    with mock.patch("vllm.__version__", "0.37.0"):
        return settings(folder, None, {})


def pickled_back_end():
    return pickle.dumps(register())


def nosas_rope(folder, asked, options):
    """With the warnings about its length."""
    with mock.patch.dict(os.environ, VLLM_ALLOW_LONG_MAX_MODEL_LEN="1"):
        config = configured(folder, asked, **options)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        return Settings.of(config).rope, sum("not stretched" in str(one.message) for one in warned)


def built_as_other_loaders_do(folder, cases):
    """On the meta device, and then with new parameters.

    For each case, the refusal or the gains that attention has.
    """
    with set_current_vllm_config(configured(folder, attention_backend=None)):
        init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        initialize_model_parallel(1)
    outcomes = []
    for options in cases:
        config = configured(folder, attention_backend=None, **options)
        try:
            with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
                attention = initialize_model(config).model.layers[0].self_attn
        except InputError as error:
            outcomes.append(str(error))
        else:
            attention.register_parameter("A", torch.nn.Parameter(torch.tensor([2.0, 3.0])))
            outcomes.append(attention.attn.impl.head_weights().gain.tolist())
    return outcomes


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at a time."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = {
            id(x.untyped_storage())
            for x in tree_leaves((args, kwargs))
            if isinstance(x, torch.Tensor)
        }
        result = function(*args, **kwargs or {})
        for storage in (
            x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)
        ):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.bytes = max(self.bytes, sum(self.live.values()))
        return result


@contextmanager
def launching_nothing_on_an_h100():
    with (
        mock.patch.object(Gpu, "of", return_value=H100),
        mock.patch("nosa_tune.dispatch.kernels.launches_kernels"),
        intercepting(lambda *arguments, **options: None),
    ):
        yield


def reserved_and_taken(folder, method, requests):
    """The scratch of one layer, for a batch of 8,192 tokens that all follow one cached document of
    128,000.
    """
    config = configured(
        folder, {"method": method}, dtype="bfloat16", max_model_len=140000, max_num_seqs=requests
    )
    kv_heads = config.model_config.get_total_num_kv_heads()
    cache = torch.empty(
        4000, kv_heads, 64, values_per_token(128), dtype=torch.bfloat16, device="meta"
    )
    q, k, v, out = (cache.new_empty(8192, heads, 128) for heads in (32, kv_heads, kv_heads, 32))
    common = equal_chunks(requests, tokens=8192 // requests, cached=128000, table_width=2200)
    with set_current_vllm_config(config), launching_nothing_on_an_h100():
        layer = NosaTuneBackend.get_impl_cls()(32, 128, 128**-0.5, kv_heads)
        described = NosaTuneBackend.get_builder_cls()(None, [], config, cache.device).build(
            0, common
        )
        with Peak() as reserved:
            layer.forward(None, q, k, v, cache, None, out)
        with Peak() as taken:
            layer.forward(None, q, k, v, cache, described, out)
    return reserved.bytes, taken.bytes
