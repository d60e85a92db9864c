import pytest

from nosa_tune.kernel_templates import TEMPLATES
from nosa_tune.report.bounds import bound_of
from nosa_tune.search.autotune.keys import DTYPES
from tests.support.kernels import workload
from tests.support.records import H100, winner

FACTS = {"programs": 4096, "occupancy": 32, "matrix": "", "spills": 0}


@pytest.mark.parametrize(
    ("time_us", "facts", "bound"),
    [
        (4, FACTS, "bound by the latency of a launch"),
        (100, FACTS | {"memory_us": 95}, "bound by memory, at 95% of a copy's speed"),
        (
            100,
            FACTS | {"programs": 48, "matrix": "mma"},
            "likely bound by its grid: 48 programs for 132",
        ),
        (
            100,
            FACTS | {"matrix": "wgmma", "memory_us": 10},
            "likely bound by its wgmma products, with 32 warps",
        ),
        (100, FACTS | {"spills": 64}, "likely bound by its spills"),
        (100, FACTS | {"occupancy": 4}, "likely bound by latency, with 4 warps"),
    ],
)
def test_anothers_kernel_is_judged_by_its_facts(time_us, facts, bound):
    one = winner(
        "rms_norm", workload(), H100, workload={DTYPES: "float16"}, time_us=time_us, compiled=facts
    )
    assert bound_of(one, None).startswith(bound)


def test_a_template_is_judged_by_its_rate_and_never_by_its_rehearsed_grid():
    template, work = TEMPLATES["gate_up"], workload(keys=8192, queries=8192, hidden=4096, mlp=16384)
    at_peak = template.cost(work).flops / 989e6
    fast, slow = (
        winner("gate_up", work, H100, time_us=at_peak / share, compiled=FACTS | {"programs": 3})
        for share in (0.7, 0.1)
    )
    assert bound_of(fast, template) == "bound by arithmetic, at 70% of its peak"
    assert bound_of(slow, template).startswith("likely bound by its instructions")
