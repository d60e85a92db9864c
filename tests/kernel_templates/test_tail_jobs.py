"""The sort that turns the tail's picks into jobs."""

from types import SimpleNamespace

import pytest
import torch

from nosa_tune.kernel_templates.attention.tail_jobs import make_jobs
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from tests.support.kernels import DEVICE


@pytest.mark.parametrize(("segment", "job_size"), [(64, 8), (100, 1), (7, 256), (4096, 32)])
def test_every_pick_is_in_one_job_and_jobs_run_by_head_and_segment(segment, job_size):
    batch = Batch(
        (Piece(0, 400, 550), Piece(9, 0, 30), Piece(10, 639, 640), Piece(20, 700, 790)), DEVICE
    )
    order = torch.rand(batch.tokens, 3, 6, generator=torch.Generator().manual_seed(0)).argsort(2)
    tail = order[..., :4].int().to(DEVICE).masked_fill(batch.positions[:, None, None] < 384, -1)
    physical_blocks = torch.arange(33, dtype=torch.int32, device=DEVICE) * 2
    jobs, filed = make_jobs(
        tail, SimpleNamespace(block_table=physical_blocks), batch, segment, job_size
    )

    filed, first_entries = (
        filed.flatten().tolist(),
        ((batch.slots - batch.positions) // 64).tolist(),
    )
    found = [
        (page, *divmod(pick, 1 << 16))
        for page, first, end in jobs.tolist()
        for pick in filed[first:end]
    ]
    wanted = [
        ((first_entries[token] + int(tail[token, head, part])) * 2 * 3 + head, token, part)
        for token, head, part in (tail >= 0).nonzero().tolist()
    ]
    assert sorted(found) == sorted(wanted)
    bins = [(page % 3, token // segment, page) for page, token, _ in found]
    assert bins == sorted(bins)
    assert (jobs[:, 2] - jobs[:, 1]).max() <= job_size
