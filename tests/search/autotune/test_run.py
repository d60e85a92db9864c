"""Unedited programs under `nosa-tune run`, in Triton's interpreter."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.search.autotune.kernels import measured, outcomes

SCRIPT = """
import os, sys, time
import torch, triton, triton.language as tl

FAULTS = sys.argv[1].split(",")

class OwnRun(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args))
        time_of = lambda config: self._bench(*args, config=config, **kwargs)
        self.best_config = min(self.configs, key=time_of)
        return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())

class Wrapping(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)

@triton.autotune([triton.Config({"FAULT": fault}) for fault in FAULTS], key=["n"])
@triton.jit
def increment(x, n, FAULT: tl.constexpr):
    if FAULT == "abort":
        os.abort()
    if FAULT == "hang" or (FAULT == "stalls" and os.environ.get("STALL")):
        time.sleep(600)
    if FAULT != "wrong":
        time.sleep(0.02 if FAULT == "quick" else 0.1)
    at = tl.arange(0, 8)
    tl.store(x + at, tl.load(x + at, at < n) + (2 if FAULT == "wrong" else 1), at < n)

kernels = [increment]
if "--subclasses" in sys.argv:
    arguments = increment.fn, increment.arg_names, increment.configs, ["n"], None, None
    kernels = [OwnRun(*arguments), Wrapping(*arguments)]
for n, kernel in enumerate(kernels, 3):
    x = torch.zeros(n)
    kernel[(1,)](x, n)
    print(kernel.best_config.kwargs["FAULT"], x.tolist())
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)

    def start(*arguments, **environment):
        return subprocess.Popen(
            [sys.executable, "-m", "nosa_tune", *map(str, arguments)],
            cwd=tmp_path,
            text=True,
            env=os.environ | {"TRITON_INTERPRET": "1"} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    return start


def finish(process, code=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == code, err
    return out, err


@pytest.mark.slow
def test_a_script_survives_an_abort_and_a_hang_and_a_second_process_tunes_nothing(start, db):
    command = "run", "--timeout", 3, "script.py", "wrong,abort,slow,hang,quick"
    out, err = finish(start(*command))
    assert out == "quick [1.0, 1.0, 1.0]\n"
    assert outcomes(db) == {
        "wrong": "disagrees",
        "abort": "crash",
        "slow": "ok",
        "hang": "timeout",
        "quick": "ok",
    }
    assert "1 of the 5 configs of script.increment disagree" in err
    assert "1 tuned (5 new measurements" in err
    out_again, err_again = finish(start(*command))
    totals, _header, row = err_again.splitlines()
    assert out_again == out
    assert (
        totals
        == "nosa-tune: kernels and keys: 0 tuned (0 new measurements in 0.0 s), 1 from the database"
    )
    assert row.split()[:2] == ["100%", "script.increment"]
    assert "its listed FAULT=quick" in row


@pytest.mark.slow
def test_it_resumes_after_kill_9_and_processes_share_the_work(start, db):
    command = "run", "script.py", "wrong,slow,stalls,quick"
    killed = start(*command, STALL="1")
    while len(first := measured(db)) < 2:
        assert killed.poll() is None, killed.communicate()
        time.sleep(0.05)
    workers = psutil.Process(killed.pid).children(recursive=True)
    killed.kill()
    finish(killed, code=-9)
    assert all(
        worker.status() == psutil.STATUS_ZOMBIE
        for worker in psutil.wait_procs(workers, timeout=10)[1]
    )

    (one, said), (other, said_too) = map(finish, [start(*command), start(*command)])
    assert one == other == "quick [1.0, 1.0, 1.0]\n"
    assert sorted(text.count("1 tuned (2 new measurements") for text in (said, said_too)) == [0, 1]
    assert {one.config["FAULT"]: one.times_us for one in first}.items() < {
        one.config["FAULT"]: one.times_us for one in measured(db)
    }.items()


@pytest.mark.slow
def test_subclasses_in_a_module_are_tuned(start, db):
    out, _ = finish(start("run", "-m", "script", "wrong,slow,quick", "--subclasses"))
    assert out == "quick [1.0, 1.0, 1.0]\nquick [1.0, 1.0, 1.0, 1.0]\n"
    assert len(measured(db)) == 6


@pytest.mark.slow
def test_the_program_keeps_its_arguments_exit_code_and_sitecustomize_and_its_children_are_patched(
    start, tmp_path
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 7")
    (tmp_path / "parent.py").write_text(
        "import json, sitecustomize, subprocess, sys\n"
        "print(json.dumps([sys.argv[1:], sitecustomize.MINE, 'torch' in sys.modules]), "
        "flush=True)\n"
        "subprocess.run([sys.executable, 'script.py', 'slow,quick'])\n"
        "sys.exit(5)\n"
    )
    process = start(
        "run",
        "--no-tune",
        "parent.py",
        "--widen",
        "--help",
        "a b",
        PYTHONPATH=str(tmp_path / "site"),
    )
    out, err = finish(process, code=5)
    assert out == json.dumps([["--widen", "--help", "a b"], 7, False]) + "\nslow [1.0, 1.0, 1.0]\n"
    assert "1 not tuned" in err


def test_a_missing_script_is_an_error(start):
    assert finish(start("run", "nothing.py"), code=2)[1].startswith(
        "error: there is no script nothing.py"
    )


@pytest.mark.slow
def test_the_example_runs(db):
    example = Path(__file__).parents[3] / "examples/matmul.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert float(result.stdout.split()[-1]) < 1e-3
    assert [one.status for one in measured(db)] == ["ok"] * 5


@pytest.mark.slow
@pytest.mark.parametrize("command", ["pytest", "./job.sh"])
def test_a_command_runs_and_its_python_is_patched(start, tmp_path, command):
    (tmp_path / "pytest").mkdir()  # a folder of that name is no script
    (tmp_path / "test_it.py").write_text(
        "import triton\ndef test_it():\n    assert "
        "triton.runtime.Autotuner.run.__module__.startswith('nosa_tune')\n"
    )
    (tmp_path / "job.sh").write_text(f'#!/bin/sh\nexec {sys.executable} -m pytest "$@"\n')
    (tmp_path / "job.sh").chmod(0o755)
    assert "1 passed" in finish(start("run", "--plain", command, "-q", "test_it.py"))[0]


@pytest.mark.parametrize("flags", [[], ["--check"]], ids=str)
@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name
)
def test_a_signal_reaches_the_program_and_nothing_is_left_behind(start, tmp_path, flags, number):
    (tmp_path / "temporary").mkdir()
    (tmp_path / "waits.py").write_text(
        f"import signal, sys, time\nsignal.signal({int(number)}, lambda *_: sys.exit(7))\n"
        "print(flush=True)\nfor _ in range(3000): time.sleep(0.1)\n"
    )
    process = start("run", *flags, "waits.py", TMPDIR=str(tmp_path / "temporary"))
    process.stdout.readline()
    process.send_signal(number)
    finish(process, code=7)
    assert list((tmp_path / "temporary").iterdir()) == []


SIGNALS_A_THREAD = """
import os, signal, sys, threading, time
from nosa_tune.cli.program import wait_for

def signal_this_thread():
    while not callable(signal.getsignal(signal.SIGUSR2)):
        time.sleep(0.01)
    time.sleep(0.2)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

threading.Thread(target=signal_this_thread).start()
print(wait_for(["sleep", "30"], dict(os.environ)))
"""


def test_a_signal_that_another_thread_takes_reaches_the_program():
    printed = subprocess.check_output([sys.executable, "-c", SIGNALS_A_THREAD], text=True)
    assert int(printed) == -signal.SIGTERM


RANK = """
import os, sys, time, torch, triton, triton.language as tl, nosa_tune
from pathlib import Path
rank = int(sys.argv[1])
n = (100, 120)[rank]

def total(x, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + at, at < n, 0.0)
    tl.store(out, tl.sum(sums))

def each_rank_favours_another(x, out, n, BLOCK):
    time.sleep(0.001 if BLOCK == (128, 256)[n == 120] else 0.05)
    if os.getpid() == PROGRAM:
        print(BLOCK)

PROGRAM = os.getpid()
plain = triton.jit(total)
plain.add_pre_run_hook(each_rank_favours_another)
configs = [triton.Config({"BLOCK": b}) for b in (128, 256)]
autotuned = nosa_tune.autotune(configs, ["n"], buckets=True)(plain)
Path(f"ready{rank}").touch()
while not Path(f"ready{1 - rank}").exists():
    time.sleep(0.01)
autotuned[(1,)](torch.ones(n), torch.zeros(1), n)
plain[(1,)](torch.ones(n), torch.zeros(1), n, 64)
"""


@pytest.mark.slow
def test_ranks_that_meet_a_bucket_together_end_with_one_winner_that_is_tuned_once(start, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    (tmp_path / "spaces.py").write_text(
        "SPACES = {'total': {'BLOCK': [128, 256], 'num_warps': [4], 'num_stages': [3]}}"
    )
    ranks = [start("run", "--plain", "--spaces", "spaces.py", "rank.py", rank) for rank in (0, 1)]
    (first, first_log), (second, second_log) = map(finish, ranks)
    assert first == second
    assert set(first.split()) <= {"128", "256"}
    assert (first_log + second_log).count("nosa-tune: tuning") == 2  # once for each front end
