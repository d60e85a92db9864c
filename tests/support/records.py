"""Stored results for tests."""

from dataclasses import asdict

import triton

from nosa_tune.db.records import Winner
from nosa_tune.engine.methods import tunables
from nosa_tune.utils.gpu import Gpu

H100, H200, A100 = Gpu("NVIDIA H100 80GB HBM3", 90), Gpu("NVIDIA H200", 90), Gpu("NVIDIA A100", 80)


def winner(name, work, gpu, config=None, **changes):
    tunable = tunables()[name]
    fields = {
        "gpu": gpu.name,
        "arch": gpu.arch,
        "triton": triton.__version__,
        "torch": "2.11",
        "template": name,
        "workload": tunable.key(work),
        "fingerprint": tunable.fingerprint,
        "config": asdict(tunable.config()) | (config or {}),
        "choices": tunable.choices,
        "time_us": 10.0,
        "default_us": 20.0,
        "trials": 3,
    }
    return Winner(**fields | changes)


def said(caught):
    """The warnings that are meant for users.

    A collection of garbage may add a library's own at any time.
    """
    return [str(one.message) for one in caught if issubclass(one.category, UserWarning)]
