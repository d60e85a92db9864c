"""Logits that overflow the unshifted softmax cost no accuracy, are counted, and do not keep costing
time.
"""

import pytest
import torch

import nosa_tune
from nosa_tune.db.store import Store
from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.kernel_templates.tiles import Tile
from nosa_tune.search.core.checking import TOLERANCES, relative_error
from tests.support import checkpoints
from tests.support.kernels import DEVICE, DTYPE, FAST, GPU, ON_GPU, workload
from tests.support.models import assert_same_logits, prompt
from tests.support.records import winner


@pytest.mark.parametrize("kernel", ["triton", pytest.param("gluon", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["dense", "core"])
def test_just_the_tiles_that_overflow_are_redone(name, kernel):
    if kernel == "gluon" and GPU.arch != 90:
        pytest.skip("needs Hopper")
    template, work = (
        TEMPLATES[name],
        workload(q_heads=32, head_dim=128, queries=192 if ON_GPU else 48, keys=448),
    )
    config = template.config(**FAST[name]) if kernel == "gluon" else template.config(shifted=False)
    torch.manual_seed(0)
    q, kv, *others, out, tally = template.example(work, DEVICE)
    kv.k[..., 0] = 8.0
    q[:, :, 0] = 0.0
    # For one row all weights overflow, and for another all vanish.
    q[3, 5, 0], q[-1, 20, 0] = 256.0, -256.0
    if name == "core":
        others[-1].lse[:, -1, 20] = -300.0
    template.reference(q, kv, *others, want := torch.empty_like(out), tally)
    template.launch(config, q, kv, *others, out.fill_(torch.nan), tally)
    for rows in (slice(None), (3, 5), (-1, 20)):
        assert relative_error(out[rows], want[rows]) < TOLERANCES[DTYPE].of_template
    assert tally.tolist()[:2] == [
        2,
        2 * Tile.of(256 if kernel == "gluon" else config.rows, 16).rows,
    ]


@pytest.mark.parametrize("kernel", ["triton", pytest.param("gluon", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("keys", [2200, 5130])
def test_scores_are_right_when_an_early_window_outweighs_the_rest_beyond_float32(kernel, keys):
    if kernel == "gluon" and GPU.arch != 90:
        pytest.skip("needs Hopper")
    template, work = (
        TEMPLATES["query_scores"],
        workload(q_heads=32, head_dim=128, queries=24, keys=keys),
    )
    torch.manual_seed(0)
    q, windows, *others = template.example(work, DEVICE)
    windows[:, :, 0], q[:, :, 0] = 0.0, 0.0
    windows[9, :, 0], q[3, 5, 0], q[-1, 22, 0] = 16.0, 128.0, 128.0
    want = template.reference(q, windows, *others)
    assert want[3, 0, 2] > 1
    assert (
        relative_error(template.launch(template.config(kernel=kernel), q, windows, *others), want)
        < 1e-4
    )


def test_a_layer_that_keeps_overflowing_turns_to_the_shifted_kernel(tmp_path, db):
    tensors = checkpoints.tiny_tensors()[0]
    # As Qwen2's can be, in a channel that RoPE hardly turns.
    for layer, size in enumerate((0.0, 30.0)):
        for name, heads in (("q", 8), ("k", 2), ("v", 2)):
            bias = torch.zeros(heads, 64).index_fill_(1, torch.tensor([31]), size * (name != "v"))
            tensors[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = bias.flatten()
    folder, ids = checkpoints.write(tmp_path / "model", tensors, model_type="qwen2"), [prompt(32)]
    careful = nosa_tune.load(folder, method="dense")
    Store(db, writable=True).save(winner("dense", careful.plan(32).workload, GPU, FAST["dense"]))
    model = nosa_tune.load(folder, method="dense")

    first = model.prefill(ids, logits_to_keep=0).logits
    assert (model.runner.overflows.redone_tiles, model.runner.overflows.shifted) == (2, {1})
    assert_same_logits(model.prefill(ids, logits_to_keep=0).logits, first)
    assert model.runner.overflows.redone_tiles == 2
