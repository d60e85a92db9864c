"""What `test_vllm_front.py` runs in processes of their own: real models of vLLM's, with its Triton
attention.

The scheduler and the model runner are made up.
"""

import logging
import tempfile
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import SamplingParams
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionImpl,
    TritonAttentionMetadataBuilder,
)

from nosa_tune.attention import ADAPTIVE, adaptive
from nosa_tune.dispatch.dispatcher import Dispatcher
from nosa_tune.errors import InputError
from nosa_tune.integrations.vllm.front import install, splits
from nosa_tune.integrations.vllm.front.division import Limits
from nosa_tune.integrations.vllm.front.reader import PagedChunk, Reader
from nosa_tune.integrations.vllm.loaded import adapt_layers
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.repage import ForeignCache
from nosa_tune.kernel_templates.selection.threshold import Floor
from nosa_tune.search.core.checking import relative_error
from tests.integrations.in_vllm import CPU, Peak, configured, launching_nothing_on_an_h100
from tests.support import oracle
from tests.support.kernels import workload
from tests.support.records import H100

registry._run_in_subprocess = lambda task: task()  # it only saves time
PAGES = 200
SMALL_LIMITS = Limits(least_queries=100, least_keys=300, least_pairs=40000, most_keys=1000)


def as_on_a_gpu(selected_backend, attn_selector_config, num_heads=None):
    return AttentionBackendEnum[
        "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
    ].get_path()


@cache
def start_one_rank():
    # With no model, it makes the groups for experts too.
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/ranks", 0, "gloo")
        initialize_model_parallel(1)


class Runner:
    def __init__(self):
        self.model_state = SimpleNamespace(prepare_attn=lambda input_batch: None)

    def add_requests(self, scheduler_output):
        pass


def build(config, device):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        start_one_rank()
        with (
            mock.patch.object(current_platform, "get_attn_backend_cls", as_on_a_gpu),
            torch.device(device),
        ):
            initialize_model(config)


def outcome(folder, options):
    """The line in the log, or else the refusal, or else why vLLM itself cannot build the model on a
    CPU.
    """
    try:
        config = configured(
            folder, {"method": "adaptive"}, **{"dtype": "bfloat16", "max_model_len": None} | options
        )
        build(config, "meta")
    except InputError:
        raise
    except Exception as error:
        return "unbuilt", repr(error)[:200]
    with mock.patch.object(install, "logger", spec=logging.Logger) as logger:
        try:
            adapt_layers(config, torch.device("meta"), Runner())
        except InputError as error:
            return "refused", str(error)
    line, *values = logger.info.call_args.args
    return "served", line % tuple(values)


def chosen_back_end(folder, asked, options):
    return getattr(configured(folder, asked, **options).attention_config.backend, "name", None)


class Server:
    """One layer, with a cache full of NaN."""

    def __init__(self, folder, threshold, page_tokens, cache_dtype):
        config = configured(
            folder, {"threshold": threshold}, kv_cache_dtype=cache_dtype, block_size=page_tokens
        )
        build(config, "cpu")
        self.runner = Runner()
        with mock.patch.object(install, "limits_for", return_value=SMALL_LIMITS):
            adapt_layers(config, CPU, self.runner)
        name, self.layer = next(iter(config.compilation_config.static_forward_context.items()))
        spec = self.layer.get_kv_cache_config(config).spec
        self.builder = self.layer.get_attn_backend().get_builder_cls()(spec, [name], config, CPU)

        self.page_tokens = page_tokens
        self.is_fp8 = cache_dtype == "fp8"
        by_token = torch.full([PAGES, page_tokens, 2, 128], torch.nan)
        self.cache = by_token.to(torch.float8_e4m3fn if self.is_fp8 else torch.float16).transpose(
            1, 2
        )
        self.scales = (0.25, 0.5, 2.0) if self.is_fp8 else (1.0, 1.0, 1.0)  # of q, k and v
        for buffer, scale in zip("qkv", self.scales, strict=True):
            getattr(self.layer, f"_{buffer}_scale").fill_(scale)

    def text(self, seed):
        """q, k and v, with values that the cache's type holds exactly."""
        random = torch.Generator().manual_seed(seed)
        drawn = (torch.randn(700, heads, 64, generator=random) for heads in (8, 2, 2))
        return [
            x.to(self.cache.dtype).float() * scale
            for x, scale in zip(drawn, self.scales, strict=True)
        ]

    def run(self, requests, images=None, scored=()):
        """Each request is its text, pages, first and last new position.

        Returns their outputs, and which were ours.
        """
        names = [str(place) for place in range(len(requests))]
        new = [
            SimpleNamespace(
                req_id=name,
                sampling_params=SamplingParams(prompt_logprobs=1 if at in scored else None),
            )
            for at, name in enumerate(names)
        ]
        self.runner.add_requests(
            SimpleNamespace(finished_req_ids=set(names), scheduled_new_reqs=new)
        )
        self.runner.model_state.prepare_attn(SimpleNamespace(req_ids=names))

        stored = []
        for text, pages, start, stop in requests:
            q, k, v = (x[start:stop] / scale for x, scale in zip(text, self.scales, strict=True))
            position = torch.arange(start, stop)
            slots = pages[position // self.page_tokens], slice(None), position % self.page_tokens
            self.cache[slots] = torch.cat([k, v], 2).to(self.cache.dtype)
            stored.append(q)
        padding = torch.zeros(3, 8, 64)  # as in a piecewise graph
        q = torch.cat([*stored, padding]).to(self.cache.dtype)
        counts = [stop - start for *_, start, stop in requests]
        edges = torch.tensor([0, *counts]).cumsum(0).int()
        lengths = torch.tensor([stop for *_, stop in requests], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=edges,
            query_start_loc_cpu=edges,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(requests),
            num_actual_tokens=sum(counts),
            max_query_len=max(counts),
            max_seq_len=int(lengths.max()),
            block_table_tensor=torch.stack([pages for _, pages, *_ in requests]).int(),
            slot_mapping=torch.zeros(len(q), dtype=torch.int64),
            mm_req_doc_ranges=images,
        )
        metadata = self.builder.build(0, common)
        out = torch.full(q.shape, torch.nan, dtype=torch.float16)
        unread = torch.zeros(len(q), 2, 64, dtype=torch.float16)
        cache = self.cache.view(torch.uint8) if self.is_fp8 else self.cache
        self.layer.impl.forward(self.layer, q, unread, unread, cache, metadata, output=out)
        ours = (
            [rows.start for rows, _ in metadata.division.ours]
            if hasattr(metadata, "division")
            else []
        )
        return out[: sum(counts)].split(counts), [int(edge) in ours for edge in edges[:-1]]


def _expected(text, start, stop, threshold):
    q, k, v = (x[:stop] for x in text)
    rows = torch.arange(start, stop)
    kept = oracle.keep(q[rows], k, rows, threshold, *adaptive.FLOOR)
    return oracle.attend(q[rows], k, v, 0 * k[..., 0], kept, rows)


def errors_of_mixed_batches(folder, threshold, page_tokens, cache_dtype):
    """For each request of each batch: whether it was ours, its error against our rule, and against
    dense attention.
    """
    adaptive.FLOOR = Floor(local=1, highest=1, least_peak=1, first_selecting=0)
    server = Server(folder, threshold, page_tokens, cache_dtype)
    shuffled = torch.randperm(PAGES, generator=torch.Generator().manual_seed(0))
    texts = {name: server.text(seed) for seed, name in enumerate("abcd")}
    pages = dict(zip("abcd", shuffled.chunk(4), strict=True))
    batches = [
        [("a", 0, 20), ("b", 0, 331)],
        [("a", 20, 21), ("b", 331, 531), ("c", 0, 9), ("d", 0, 400)],  # ours lie between vLLM's
        [("a", 21, 22), ("b", 531, 532), ("d", 400, 404)],
        [("d", 404, 577)],
    ]
    outcomes = []
    for batch in batches:
        outputs, are_ours = server.run(
            [(texts[name], pages[name], start, stop) for name, start, stop in batch]
        )
        for (name, start, stop), got, is_ours in zip(batch, outputs, are_ours, strict=True):
            errors = [
                relative_error(got, _expected(texts[name], start, stop, rule))
                for rule in (threshold, 0)
            ]
            outcomes.append((is_ours, *errors))
    return outcomes


def which_are_ours(folder, cases):
    server = Server(folder, 0.5, 16, "auto")
    text = server.text(0)
    requests = [(text, torch.arange(50), 0, 3), (text, torch.arange(50, 100), 256, 400)]
    with mock.patch.object(server.layer.impl, "forward"):
        return [server.run(requests, **case)[1] for case in cases]


def splits_of(folder, batches):
    """The limit on the splits of vLLM's part of each batch, with room for 100 tokens' results."""
    their_build = TritonAttentionMetadataBuilder.build

    def as_flash_attention_does(*arguments):
        metadata = their_build(*arguments)
        metadata.max_num_splits = 0
        return metadata

    limits = []
    with (
        mock.patch.object(TritonAttentionImpl, "vllm_flash_attn_version", 3, create=True),
        mock.patch.object(TritonAttentionImpl, "forward") as their_forward,
        mock.patch.object(TritonAttentionMetadataBuilder, "build", as_flash_attention_does),
        mock.patch.object(install, "multiprocessors", return_value=132),
        mock.patch.object(splits, "SPLIT_BYTES", 100 * 8 * 65 * 4),
        mock.patch.object(Reader, "attend"),
    ):
        server = Server(folder, 0.5, 16, "auto")
        for batch in batches:
            server.run([(server.text(0), torch.arange(50), *edges) for edges in batch])
            limits.append(their_forward.call_args.args[5].max_num_splits)
    return limits


def admitted(q_heads, chunks):
    """For each chunk's queries and keys."""
    limits = install.limits_for(workload(q_heads=q_heads, head_dim=128), longest=131072)
    return limits.admit(*np.array(chunks).T).tolist()


def sweep(folder, changes):
    """The outcome for each causal model that both libraries have, with transformers' default
    config.
    """
    supported = registry.ModelRegistry.get_supported_archs()
    outcomes = {}
    for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name in supported:
            config = transformers.AutoConfig.for_model(kind)
            config.update({"architectures": [name]} | changes.get(kind, {}))
            config.save_pretrained(folder / kind)
            outcomes[kind] = outcome(folder / kind, {})
    return outcomes


def reserved_and_taken(head_dim, kv_heads):
    """The scratch for the longest chunk, with the copy of q that an FP8 cache or a fused projection
    needs.
    """
    heads = workload(q_heads=32, kv_heads=kv_heads, head_dim=head_dim, dtype=torch.bfloat16)
    meta = torch.device("meta")
    q = torch.empty(8192, 64, head_dim, dtype=heads.dtype, device=meta)[:, :32]
    cache = ForeignCache(q.new_empty(8192, kv_heads, 16, 2 * head_dim))
    request = PagedChunk(
        Batch((Piece(0, 131072 - 8192, 131072),), meta), q.new_empty(8192, dtype=torch.int32)
    )
    out = q.new_empty(q.shape)
    with launching_nothing_on_an_h100():
        reader = Reader(
            ADAPTIVE, heads, install.limits_for(heads, 131072), 8192, Dispatcher.open(H100), meta
        )
        with Peak() as taken:
            reader.attend(q, cache, request, 1.0, out)
    return reader.scratch_bytes(), taken.bytes
