"""A worker's life: it crashes, starts again, and leaves nothing open."""

import gc
import os
import sys
from contextlib import closing

import psutil
import pytest

from nosa_tune.search.core.workers.fork_server import ForkServer
from nosa_tune.search.core.workers.worker import Failure, Worker


def die(words):
    print(words, end="", file=sys.stderr, flush=True)
    os._exit(1)


def crash_twice_and_lose_the_server():
    with closing(Worker(ForkServer({}))) as worker:
        with pytest.raises(Failure, match="crash: last words"):
            worker.call(60, die, "last words")
        with pytest.raises(Failure, match="crash: the worker died"):
            worker.call(60, die, "")
        server = psutil.Process(worker.call(60, os.getppid))
        server.kill()
        server.wait(60)
        with pytest.raises(Failure):
            worker.call(60, die, "")
        assert worker.call(60, os.getppid) != server.pid


@pytest.mark.slow
def test_each_crash_has_its_own_last_words_and_no_file_is_left_open(recwarn):
    gc.collect()
    recwarn.clear()
    crash_twice_and_lose_the_server()
    gc.collect()
    assert [str(one.message) for one in recwarn if one.category is ResourceWarning] == []
