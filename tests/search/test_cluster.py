"""Several gpus: on a real Ray instance on loopback, and on one machine."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
import torch

import nosa_tune
from nosa_tune.db.store import Store
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers import gpus
from nosa_tune.search.core.workers.worker import Lost
from nosa_tune.utils.gpu import Gpu
from tests.search.test_search import measurements


@pytest.fixture
def address():
    options = {"include_dashboard": False, "object_store_memory": 80 << 20, "log_to_driver": False}
    address = ray.init("local", num_cpus=2, num_gpus=0, **options).address_info["address"]
    assert address.startswith("127.0.0.1:")
    yield address
    ray.shutdown()


def hosts():
    """The actors' processes."""
    return [
        one
        for one in psutil.Process().children(recursive=True)
        if one.name().startswith("ray::_Host")
    ]


@pytest.mark.slow
def test_a_search_on_ray_survives_a_killed_worker(address, db):
    names = ["rms_norm", "compress", "rope_cis"]
    with ThreadPoolExecutor(1) as thread:
        search = thread.submit(
            nosa_tune.tune, "tiny", templates=names, seqlens=[128], trials=10, ray=address
        )
        while not measurements(db) or not all(host.children() for host in hosts()):
            assert not search.done(), search.result()
            time.sleep(0.01)
        victim, _ = hosts()
        workers = [worker for host in hosts() for worker in host.children()]
        victim.kill()
        assert len(Store(db, writable=False).results().winners) < 3
        result = search.result()
    assert result.complete
    assert sorted(winner.template for winner in result.winners) == sorted(names)
    assert result.outcomes == {"ok": 30}  # none was blamed, and none was measured twice
    assert all(
        worker.status() == psutil.STATUS_ZOMBIE
        for worker in psutil.wait_procs(workers, timeout=10)[1]
    )


def test_an_address_where_nothing_listens_is_refused(db):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(nosa_tune.InputError, match="cannot reach the Ray cluster"):
            nosa_tune.tune("tiny", ray=f"127.0.0.1:{closed.getsockname()[1]}")
    assert not db.exists()


def test_a_gpu_that_stays_lost_is_left_out(db, monkeypatch):
    lost, kept = (gpus.local_gpus("cpu")[0] for _ in range(2))
    monkeypatch.setattr(lost, "is_alive", lambda: False)

    def task(workers):
        if workers is lost:
            raise Lost
        return workers

    assert Tuner([lost, kept], Store(db, writable=True), 0).on_a_gpu(task) is kept
    with pytest.raises(nosa_tune.SearchError, match="run the same command"):
        Tuner([lost], Store(db, writable=True), 0).on_a_gpu(task)


def test_every_local_gpu_of_the_same_model_gets_a_worker(monkeypatch):
    names = ["one", "other", "one"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(Gpu, "of", lambda device: Gpu(names[device.index], 90))
    monkeypatch.setattr(
        gpus, "parse_device", lambda name: torch.device("cuda", torch.device(name).index or 0)
    )
    assert [workers.device.index for workers in gpus.local_gpus("cuda")] == [0, 2]
    assert [workers.device.index for workers in gpus.local_gpus("cuda:2")] == [2]
