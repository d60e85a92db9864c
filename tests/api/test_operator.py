"""`sparse_attention`."""

import pytest
import torch

from nosa_tune import Budget, InputError, sparse_attention
from nosa_tune.search.core.checking import TOLERANCES, relative_error
from tests.support import oracle
from tests.support.kernels import DEVICE, DTYPE, SMALL, random_inputs

pytestmark = pytest.mark.usefixtures("references")


def batch_of(*lengths):
    return [
        torch.stack(part)
        for part in zip(*(random_inputs(n, seed=i) for i, n in enumerate(lengths)), strict=True)
    ]


def assert_matches_oracle(out, q, k, v, cis, budget=SMALL):
    q, k, v = (x.float() for x in (q, k, v))
    rows = torch.arange(len(k) - len(q), len(k), device=DEVICE)
    want = oracle.attend(
        q, k, v, cis, oracle.select(oracle.query_scores(q, k, rows), cis, rows, budget), rows
    )
    errors = (out - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)
    # In 16 bits, a near tie may flip a row's pick.
    share = 1.0 if out.dtype == torch.float32 else 0.9
    assert errors.quantile(share) < TOLERANCES[DTYPE].of_template


def test_a_batch_with_fewer_queries_than_keys():
    q, k, v, cis = batch_of(700, 700)
    out = sparse_attention(q[:, -90:], k, v, cis, budget=SMALL)
    for index in range(2):
        assert_matches_oracle(out[index], q[index, -90:], k[index], v[index], cis[index])


def test_packed_sequences_of_which_one_has_no_queries():
    sequences, counts = (
        [random_inputs(length, seed=length) for length in (600, 40, 77)],
        [200, 0, 77],
    )
    q = torch.cat([s[0][len(s[0]) - count :] for s, count in zip(sequences, counts, strict=True)])
    k, v, cis = (torch.cat([s[part] for s in sequences]) for part in (1, 2, 3))
    edges = {"cu_seqlens_q": [0, 200, 200, 277], "cu_seqlens_k": [0, 600, 640, 717]}
    out = sparse_attention(
        q, k, v, cis, budget=SMALL, **{n: torch.tensor(e, device=DEVICE) for n, e in edges.items()}
    )
    assert torch.equal(sparse_attention(q, k, v, cis, budget=str(SMALL), **edges), out)
    assert_matches_oracle(out[:200], q[:200], *sequences[0][1:])
    assert_matches_oracle(out[200:], *sequences[2])


def test_with_no_cis_every_free_pick_is_by_query():
    q, k, v, cis = batch_of(900)
    out = sparse_attention(q[:, -50:], k, v, budget=SMALL)
    assert_matches_oracle(
        out[0], q[0, -50:], k[0], v[0], cis[0] * 0, Budget(total=6, select=4, local=1, init=1)
    )


def test_strides_and_scale():
    q, k, v, cis = batch_of(500)
    strided = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v, cis)]
    assert torch.equal(
        sparse_attention(*strided, budget=SMALL), sparse_attention(q, k, v, cis, budget=SMALL)
    )
    doubled = sparse_attention(2 * q, k, v, cis, budget=SMALL)
    assert relative_error(sparse_attention(q, k, v, cis, budget=SMALL, scale=2 / 8), doubled) < 1e-6


def test_it_is_one_node_under_torch_compile():
    q, k, v, cis = batch_of(450)

    def layer(q, k, v, cis):
        return sparse_attention(q * 2, k, v, cis, budget=SMALL) * 2

    compiled = torch.compile(
        layer, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager"
    )
    assert torch.equal(compiled(q, k, v, cis), layer(q, k, v, cis))
    torch.library.opcheck(
        torch.ops.nosa_tune.sparse_attention, (q, k, v, cis, [6, 3, 1, 1], None, None, None)
    )


def test_bad_arguments_are_refused():
    q, k, v, cis = batch_of(20)
    cases = {
        "no backward": (q.clone().requires_grad_(), k, v),
        "at least as many keys": (q, k[:, :5], v[:, :5]),
        "cis must have shape": (q, k, v, cis[:, :5]),
        "head_dim must be 64 or 128": (q[..., :32], k[..., :32], v[..., :32]),
        "share a dtype": (q, k.half(), v),
        r"\[batch, length, heads, head_dim\]": (q[0], k[0], v[0]),
    }
    for cause, arguments in cases.items():
        with pytest.raises(InputError, match=cause):
            sparse_attention(*arguments)
    with pytest.raises(InputError, match="rise from 0 to the 20"):
        sparse_attention(
            q[0], k[0], v[0], cu_seqlens_q=torch.tensor([0, 5]), cu_seqlens_k=torch.tensor([0, 20])
        )


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_of_the_inputs_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    q, k, v, cis = (x.to(device) for x in batch_of(3000))
    want, late, stream = (
        sparse_attention(q, k, v, cis, budget=SMALL),
        torch.zeros_like(q),
        torch.cuda.Stream(device),
    )
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        # On any other stream, the op would read `late` before it is filled.
        torch.cuda._sleep(200_000_000)
        got = sparse_attention(late.copy_(q), k, v, cis, budget=SMALL)
    stream.synchronize()
    assert torch.equal(got, want)
