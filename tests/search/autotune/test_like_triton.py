"""Generated kernels and calls under both autotuners.

With every config right, nothing tells them apart.
"""

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

import nosa_tune
from tests.search.autotune.kernels import block_of, blocks, call, double, doubling, timed_by
from tests.support.kernels import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*went unchecked", "error:.*were not chosen")
BODIES = {
    "map": "tl.store(out + at, 3 * value, inside)",
    "in place": "tl.store(x + at * step, value + 1, inside)",
    "accumulate": "tl.atomic_add(total, tl.sum(value))",
    "partial sums": "tl.store(sums + tl.program_id(0), tl.sum(value * value))",
}
KERNEL = """
import triton, triton.language as tl
@triton.jit
def generated(x, out, total, sums, step, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    if EVEN:
        value = tl.load(x + at * step)
    else:
        value = tl.load(x + at * step, inside, 0.0)
"""
CASES = st.fixed_dictionaries(
    {
        "bodies": st.lists(st.sampled_from(sorted(BODIES)), min_size=1, unique=True),
        "configs": st.lists(
            st.tuples(st.sampled_from([16, 32, 64]), st.sampled_from([2, 4])),
            min_size=2,
            unique=True,
        ),
        "n": st.sampled_from([64, 70, 128]),
        "view": st.tuples(st.integers(0, 3), st.integers(1, 2)),
        "resets": st.sampled_from(["by name", "by hooks"]),
        "heuristics": st.sampled_from([None, "below", "above"]),
        "pruning": st.sampled_from([None, "early", "model"]),
        "config_hook": st.booleans(),
        "by_keyword": st.booleans(),
    }
)


def jitted(bodies, folder):
    (file := folder / f"{'_'.join(bodies)}.py").write_text(
        KERNEL + "".join(f"    {BODIES[one]}\n" for one in bodies)
    )
    exec(compile(file.read_text(), file, "exec"), scope := {"__name__": file.stem})
    return scope["generated"]


def outcome(
    autotune, kernel, *, configs, n, view, resets, heuristics, pruning, config_hook, by_keyword
):
    seen = {}

    def note(named):
        seen.update(time=1 + configs.index((named["BLOCK"], named["num_warps"])) * 5 % 7)
        if config_hook:
            named["sums"].zero_()

    def do_bench(launch, quantiles):
        launch()
        return [seen["time"]] * 3

    def before(named, reset_only=False):
        named["total"].zero_(), named["sums"].zero_()
        seen["x"] = named["x"].clone()

    options = {"reset_to_zero": ["total", "sums"], "restore_value": ["x"]}
    if resets == "by hooks":
        options = {
            "pre_hook": before,
            "post_hook": lambda named, exception: named["x"].copy_(seen["x"]),
        }
    if pruning == "early":
        options["prune_configs_by"] = {"early_config_prune": lambda every, named, **_: every[1:]}
    if pruning == "model":
        options["prune_configs_by"] = {"perf_model": lambda BLOCK, **_: BLOCK, "top_k": 2}
    listed = [
        triton.Config({"BLOCK": block}, num_warps=warps, pre_hook=note) for block, warps in configs
    ]
    even = triton.heuristics({"EVEN": lambda named: named["n"] % named.get("BLOCK", 64) == 0})
    tuner = autotune(listed, ["n"], do_bench=do_bench, **options)(
        even(kernel) if heuristics == "below" else kernel
    )

    memory = (
        torch.randint(9, [3, 300], generator=torch.Generator().manual_seed(n)).float().to(DEVICE)
    )
    (offset, step), results = view, []
    named = {
        "x": memory[0, offset::step][:n],
        "out": memory[1, offset:][:n],
        "total": memory[2, :1],
    }
    named |= {"sums": memory[2, 4:12], "step": step, "n": n} | (
        {} if heuristics else {"EVEN": False}
    )
    launch = (even(tuner) if heuristics == "above" else tuner)[
        lambda meta: (triton.cdiv(n, meta["BLOCK"]),)
    ]
    for _ in range(2):
        launch(**named) if by_keyword else launch(*named.values())
        results.append(memory.tolist())
    return listed.index(tuner.best_config), list(tuner.cache), results


@pytest.mark.slow
@settings(max_examples=40)
@given(CASES)
def test_the_results_and_the_winner_are_tritons(tmp_path_factory, case):
    folder = tmp_path_factory.mktemp("generated")
    kernel = jitted(case.pop("bodies"), folder)

    def ours(*arguments, **options):
        return nosa_tune.autotune(*arguments, **options, db=folder / "tuned.db")

    assert outcome(ours, kernel, **case) == outcome(triton.autotune, kernel, **case)


@pytest.mark.parametrize("configs", [[(16, 2), (16, 4)], [(32, 2), (16, 4), (16, 4)]])
def test_a_config_that_alone_survives_pruning_is_reset_for_as_this_triton_does(tmp_path, configs):
    kernel, case = (
        jitted(["accumulate"], tmp_path),
        {"configs": configs, "n": 64, "view": (0, 1), "pruning": "early"},
    )
    case |= {"resets": "by name", "heuristics": None, "config_hook": False, "by_keyword": False}
    assert outcome(nosa_tune.autotune, kernel, **case) == outcome(triton.autotune, kernel, **case)


def test_a_grid_sees_what_a_configs_hook_has_set():
    sizes = {}
    configs = blocks(
        16,
        32,
        pre_hook=lambda named: sizes.update(programs=triton.cdiv(named["n"], named["BLOCK"])),
    )
    kernel, x = doubling(configs), torch.ones(100, device=DEVICE)
    kernel[lambda meta: (sizes["programs"],)](x, out := torch.zeros_like(x), 100)
    assert (kernel.best_config, out.tolist()) == (configs[1], [2.0] * 100)


def test_timings_are_those_of_the_latest_key_even_from_the_database():
    by_size = timed_by(lambda named: named["n"] / named["BLOCK"])
    for kernel in (doubling(blocks(16, 32), **by_size), doubling(blocks(16, 32), **by_size)):
        for n in (32, 64):
            call(kernel, n)
            assert [kernel.configs_timings[one][0] for one in kernel.configs] == pytest.approx(
                [n / 16, n / 32]
            )


def test_tritons_printing_and_listener_work(capsys, monkeypatch):
    heard = []
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    monkeypatch.setattr(
        triton.knobs.autotuning, "listener", lambda **told: heard.append(told), raising=False
    )
    assert [block_of(doubling(blocks(16, 32))) for _ in range(2)] == [32, 32]
    assert capsys.readouterr().out.count("best config selected: BLOCK: 32") == 1
    assert [(one["fn"], one["cache_hit"]) for one in heard] == [(double, False), (double, True)]


def test_a_launch_option_at_the_call_site_is_refused_before_any_tuning(db):
    with pytest.raises(nosa_tune.InputError, match="num_warps are both given and tuned"):
        call(doubling(blocks(16, 32)), num_warps=8)
    assert not db.exists()
