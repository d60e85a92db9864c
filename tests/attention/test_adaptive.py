"""The adaptive method: one layer against the oracle, then what the engine must mind around it."""

import pytest
import torch
import transformers

import nosa_tune
from nosa_tune.attention import adaptive
from nosa_tune.attention.adaptive import AdaptiveBackend
from nosa_tune.attention.backend import Context
from nosa_tune.dispatch.dispatcher import assemble
from nosa_tune.dispatch.kernels import Kernels
from nosa_tune.evaluation.quality import Examiner
from nosa_tune.kernel_templates.attention.core import GLUON
from nosa_tune.kernel_templates.attention.softmax import new_tally
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.cache.view import logit_scale
from nosa_tune.kernel_templates.selection.threshold import FLOOR
from nosa_tune.kernel_templates.selection.votes import BlockVotes
from nosa_tune.search.core.checking import TOLERANCES, relative_error
from nosa_tune.utils.buckets import bucket
from tests.support import oracle, peers
from tests.support.kernels import (
    DEVICE,
    GPU,
    ON_GPU,
    chooser,
    random_inputs,
    scattered_cache,
    workload,
)
from tests.support.models import assert_same_logits, prompt

pytestmark = pytest.mark.usefixtures("low_floor")
THRESHOLD, IDS = 0.9, prompt(900)  # random weights attend evenly
TWO_HEADS = {"block_votes": {"heads": 2}, "keep": {"columns": 128}}
CONFIGS = [TWO_HEADS, {"listed_core": vars(GLUON)}][: 1 + ON_GPU]


@pytest.mark.parametrize("configs", CONFIGS, ids=lambda one: "")
@pytest.mark.parametrize(
    ("layout", "q_heads", "threshold"), [("ours", 8, 0.95), ("vllm", 6, 0.9), ("ours", 2, 0)]
)
def test_a_ragged_and_continued_prefill_equals_the_oracle(layout, q_heads, threshold, configs):
    spans = [(64 * 15 + 50, 64 * 17 + 9), (0, 5), (64 * 11, 64 * 11 + 1), *[(0, 9001)] * ON_GPU]
    sequences = [random_inputs(stop, q_heads, seed=stop) for _, stop in spans]
    assert bool(
        check_adaptive(sequences, [start for start, _ in spans], threshold, configs, layout)
    ) == bool(threshold)


def test_one_token_of_a_block_finds_a_needle_that_the_others_do_not_look_for(monkeypatch):
    """At the real floor.

    The needle is an eighth of its block. The other tokens share their weight among more blocks than
    the floor holds, and each of those weighs more than the needle's block does.
    """
    monkeypatch.setattr(adaptive, "FLOOR", FLOOR)
    own_block = FLOOR.first_selecting
    q, k, v, cis = (0.1 * part for part in random_inputs(64 * (own_block + 2), 2))
    asker = 64 * own_block + 7
    needle = slice(64 * 3 + 16, 64 * 3 + 24)
    k[64 * 5 : 64 * 62, :, 0] = 16 + 0.05 * torch.rand(64 * 57, 1, device=DEVICE)
    q[:, :, 0] = 8
    q[asker, :, 0] = 0
    q[asker, :, 1] = 8
    k[needle, :, 1] = 1.5  # which is too little for the threshold
    rows = torch.arange(64 * own_block, len(q), device=DEVICE)
    kept = oracle.keep(q[rows].float(), k.float(), rows, 0.05, *FLOOR)
    assert kept[:, 7, :5].tolist() == [[True, False, False, True, False]] * 2
    assert check_adaptive([(q, k, v, cis)], [64 * own_block], 0.05, {})


def test_a_short_prompt_is_read_densely(monkeypatch):
    monkeypatch.setattr(adaptive, "FLOOR", FLOOR)
    batches = [Batch((Piece(0, 0, length),), DEVICE) for length in (5120, 7168, 7169)]
    assert list(map(AdaptiveBackend().looks_ahead, batches)) == [False, False, True]


def test_every_block_with_a_high_peak_is_kept_though_the_floor_holds_fewer(monkeypatch, low_floor):
    """Six tokens each find a block of their own, while the rest look at another."""
    q, k, v, cis = (0.1 * part for part in random_inputs(64 * 14, 2))
    k[64 * 8 : 64 * 9, :, 0] = 10
    q[:, :, 0] = 8
    for block in range(1, 7):
        k[64 * block : 64 * block + 8, :, block] = 4
        q[64 * 12 + block, :, 0] = 0
        q[64 * 12 + block, :, block] = 8
    dropped = []
    for least_peak in (1, 1000):
        monkeypatch.setattr(adaptive, "FLOOR", low_floor._replace(least_peak=least_peak))
        dropped.append(check_adaptive([(q, k, v, cis)], [64 * 12], 0.5, {}))
    tokens_and_heads = 64 * 2
    assert dropped == [2 * tokens_and_heads, 6 * tokens_and_heads]


def test_a_sequences_first_query_blocks_keep_everything_beside_later_ones(monkeypatch, low_floor):
    monkeypatch.setattr(adaptive, "FLOOR", low_floor._replace(first_selecting=10))
    short = random_inputs(64 * 10, 2)
    long = random_inputs(64 * 12, 2, seed=1)
    dropped = check_adaptive([long], [64 * 10], 1, {})
    assert dropped
    assert check_adaptive([short, long], [64 * 8, 64 * 9], 1, {}) == dropped


@pytest.mark.parametrize("size", [1, 100, -100])
def test_votes_are_right_however_far_an_early_block_lies_from_the_latest(size):
    template = BlockVotes()
    q, means, batch, scale = template.example(workload(queries=4, keys=64 * 80), DEVICE)
    means[:, :4] *= size
    got = template.launch(template.config(), q, means, batch, scale).weights[..., :80]
    want = template.reference(q, means, batch, scale).weights[..., :80]
    assert relative_error(got, want) < 1e-4


def check_adaptive(sequences, starts, threshold, configs, layout="ours"):
    """Packs the sequences' queries from `starts` on into one call.

    Returns the number of blocks that were dropped.
    """
    spans = [(start, len(one[0])) for start, one in zip(starts, sequences, strict=True)]
    kv, firsts = scattered_cache(sequences, layout)
    batch = Batch(
        tuple(Piece(first, *span) for first, span in zip(firsts, spans, strict=False)), DEVICE
    )
    whole = Batch(tuple(piece._replace(start=0) for piece in batch.pieces), DEVICE)
    kv.write(whole.slots, *(torch.cat([one[part] for one in sequences]) for part in (1, 2, 3)))
    backend = AdaptiveBackend(threshold)
    work = workload(
        q_heads=sequences[0][0].shape[1],
        kv_heads=kv.heads,
        keys=bucket(max(stop for _, stop in spans)),
    )
    kernels = Kernels(assemble(work, GPU, backend, False, chooser(work, configs)), launch=True)
    backend.summarise(context := Context(kernels, kv, logit_scale(64), new_tally(DEVICE)), whole)
    q = torch.cat([one[0][start:] for one, (start, _) in zip(sequences, spans, strict=True)])
    out, errors, kept = backend.prefill(context, q, batch, torch.empty_like(q)), [], 0
    for (rows, _), (_, k, v, cis) in zip(batch, sequences, strict=True):
        positions, (k, v) = batch.positions[rows], (k.float(), v.float())
        mask = oracle.keep(q[rows].float(), k, positions, threshold, *adaptive.FLOOR)
        want, kept = (
            oracle.attend(q[rows].float(), k, v, 0 * cis, mask, positions),
            kept + (mask.sum(2) - 1).sum(),
        )
        errors += map(relative_error, out[rows].split(64), want.split(64))
    # In 16 bits, rounding the mean keys can move a block across the threshold.
    errors = torch.tensor(errors)
    assert (errors.median() if ON_GPU else errors.max()) < TOLERANCES[q.dtype].of_template
    assert context.tally[2].item() == pytest.approx(
        kept.item() if threshold else 0, rel=0.01 * ON_GPU
    )
    return context.tally[3].item()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    peers.seeded("qwen3", folder := tmp_path_factory.mktemp("adaptive"))
    return folder


@pytest.fixture
def model(folder, references):
    return nosa_tune.load(folder, threshold=THRESHOLD)


def test_a_threshold_of_0_is_dense_and_a_higher_one_keeps_less(folder, model):
    dense, every = (nosa_tune.load(folder, **one).prefill([IDS]) for one in ({}, {"threshold": 0}))
    assert_same_logits(every.logits, dense.logits)
    least = nosa_tune.load(folder, method="adaptive", threshold=1).prefill([IDS]).density
    assert dense.density == every.density == 1 > model.prefill([IDS]).density > least > 0.4
    assert (model.method, model.threshold) == ("adaptive", THRESHOLD)


def test_a_budgets_density_is_its_share_of_the_earlier_blocks(folder, references):
    assert nosa_tune.load(folder, budget="3,1,1,1").prefill([IDS[:320]]).density == (
        1 + 2 + 2 + 2
    ) / (1 + 2 + 3 + 4)


def test_logits_depend_neither_on_which_are_kept_nor_on_the_batch_or_offload(folder, model):
    every = model.prefill([IDS], logits_to_keep=0).logits[0]
    assert_same_logits(
        model.prefill([IDS], logits_to_keep=torch.tensor([700, -1])).logits[0], every[[700, -1]]
    )
    offloaded = nosa_tune.load(folder, threshold=THRESHOLD, offload=True)
    assert_same_logits(offloaded.prefill([IDS[:77], IDS]).logits[1], every[-1:])


def test_scores_are_those_of_generation_so_no_token_chooses_for_itself(model):
    contexts, counts = [IDS[:850], IDS[:700], IDS[:30]], [9, 1, 3]
    continuations, logprobs = [[], [], []], [[], [], []]
    for token in model.stream(contexts, max_new_tokens=counts, stop_ids=[]):
        continuations[token.sequence].append(token.id)
        logprobs[token.sequence].append(token.logprob)
    for got, want in zip(model.score(contexts, continuations), logprobs, strict=True):
        assert got.tolist() == pytest.approx(want, abs=0.05 if ON_GPU else 1e-4)


def test_a_saved_cache_continues_alike_and_belongs_to_its_threshold(folder, model, tmp_path):
    (cache := model.prefill([IDS[:800]]).cache).save(path := tmp_path / "saved")
    want, got = (
        model.prefill([IDS[800:]], cache=one).logits for one in (cache, model.load_cache(path))
    )
    assert torch.equal(got, want)
    with pytest.raises(nosa_tune.InputError, match=r"its threshold: 0\.9, not 0\.5"):
        nosa_tune.load(folder, threshold=0.5).load_cache(path)


@pytest.mark.parametrize("copied", ["not", "forked", "saved", "saved, then cut"])
@pytest.mark.parametrize("length", [850, 832])
def test_forgotten_tokens_leave_no_trace(model, tmp_path, length, copied):
    cache = model.prefill([IDS[:length] + prompt(150, seed=1)]).cache
    if copied == "saved":
        cache.truncate(length)
    if copied == "forked":
        cache = cache.fork(1)
    elif copied != "not":
        cache.save(tmp_path / "saved")
        cache = model.load_cache(tmp_path / "saved")
    cache.truncate(length)
    got, want = (
        [token.logprob for token in model.stream(max_new_tokens=2, stop_ids=[], cache=one)]
        for one in (cache, model.prefill([IDS[:length]]).cache)
    )
    assert got == pytest.approx(want, abs=0.05 if ON_GPU else 1e-4)


def test_a_forgotten_question_leaves_its_document_as_it_was(model):
    cache = model.prefill([IDS[:700]]).cache
    first = model.prefill([IDS[700:]], cache=cache).logits
    cache.truncate(700)
    assert torch.equal(model.prefill([IDS[700:]], cache=cache).logits, first)


def test_qualitys_perplexity_is_of_scores_that_do_not_peek(model):
    [logprobs] = model.score([IDS[:700]], [IDS[700:]])
    assert Examiner(IDS, 200, []).examine(model).perplexity == pytest.approx(
        (-logprobs.mean()).exp().item(), rel=1e-4
    )


def test_transformers_refuses_only_a_loss_that_would_peek(folder, references):
    nosa_tune.register_transformers(threshold=THRESHOLD)
    ours, sdpa = (
        transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation=name
        ).requires_grad_(False)
        for name in ("nosa_tune", "sdpa")
    )
    ids = torch.tensor([IDS])
    for options in ({}, {"return_dict": False}):
        with pytest.raises(nosa_tune.InputError, match="a loss under adaptive"):
            ours(ids, labels=ids, **options)
    short = ids[:, :300]
    assert ours(short, labels=short).loss.item() == pytest.approx(
        sdpa(short, labels=short).loss.item(), rel=1e-4
    )


def test_transformers_prefills_and_decodes_as_the_engine_does(folder, references):
    nosa_tune.register_transformers(threshold=THRESHOLD)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="nosa_tune"
    )
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got = (
        torch.cat(theirs.generate(torch.tensor([IDS]), **options).logits)
        .log_softmax(1)
        .amax(1)
        .tolist()
    )
    ours, dense = (
        [
            token.logprob
            for token in nosa_tune.load(folder, threshold=one, device="cpu").stream(
                [IDS], max_new_tokens=3
            )
        ]
        for one in (THRESHOLD, 0)
    )
    assert ours == pytest.approx(got, abs=1e-4)
    assert dense != pytest.approx(got, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"threshold": one}, "from 0 to 1") for one in (-0.1, 2, float("nan"), "0.1", True)),
        ({"threshold": 0.1, "method": "sparse"}, "for the adaptive method, not for sparse"),
    ],
)
def test_a_bad_threshold_is_refused(options, cause):
    for call in (lambda **given: nosa_tune.load("tiny", **given), nosa_tune.register_transformers):
        with pytest.raises(nosa_tune.InputError, match=cause):
            call(**options)
