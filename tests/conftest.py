"""With a GPU the kernels are compiled and run on it.

Without one they run in Triton's interpreter.
"""

import gc
import importlib
import os
import pkgutil

if "PYTEST_XDIST_WORKER" in os.environ:
    # For numpy and subprocesses too, whose idle threads would spin.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    # Read when a kernel is defined, so before any import of the package.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool of processes is slow to shut down
# On Linux too, this is what keeps Ray on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import triton
from hypothesis import HealthCheck, settings

from nosa_tune import kernel_templates
from nosa_tune.kernel_templates.selection.threshold import Floor
from nosa_tune.search.core.workers.interpreter import skip_overflow_checks
from tests.support import golden, interpreter

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
interpreter.patch_once_a_launch()
skip_overflow_checks()
# Our Gluon kernels are imported on first use, which fails once `references` has changed the mode.
for module in pkgutil.walk_packages(kernel_templates.__path__, f"{kernel_templates.__name__}."):
    importlib.import_module(module.name)


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.parent.name != "search")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk through all of PyTorch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """No test sees the user's own database."""
    monkeypatch.setenv("NOSA_TUNE_DB", str(tmp_path / "tuned.db"))
    return tmp_path / "tuned.db"


@pytest.fixture
def references(monkeypatch):
    """On the CPU, models compute with the templates' references, as they do for users."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert not triton.knobs.runtime.interpret


@pytest.fixture
def low_floor(monkeypatch):
    """So that `adaptive` drops blocks from prompts of a few hundred tokens."""
    floor = Floor(local=2, highest=2, least_peak=1, first_selecting=0)
    monkeypatch.setattr("nosa_tune.attention.adaptive.FLOOR", floor)
    return floor


@pytest.fixture(scope="session")
def golden_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    golden.write(folder)
    return folder


@pytest.fixture(autouse=True)
def _gpu_memory():
    """The processes of a parallel run share the card."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
