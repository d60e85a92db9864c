import torch

from nosa_tune import Budget
from nosa_tune.kernel_templates.cache.batch import Batch, Piece
from nosa_tune.kernel_templates.selection.picks import Selection, SelectionConfig, every_block
from tests.support.kernels import DEVICE


def test_a_batch_that_its_budget_covers_gets_selections_picks_without_a_launch():
    budget = Budget(total=6, select=2, local=1, init=1)
    batch = Batch((Piece(0, 70, 384), Piece(6, 0, 65)), DEVICE)
    importance = torch.randn(8, 2, device=DEVICE)
    selected = Selection().launch(SelectionConfig(), None, importance, batch, budget)
    taken = every_block(batch, 2, budget)
    for got, want in zip(taken, selected, strict=True):
        assert (got.dtype, got.is_contiguous()) == (want.dtype, True)
        assert torch.equal(got, want)
