"""The supervisor of worker processes, on one rank and on two."""

import ctypes
import math
import os
import signal
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import pytest

from trtconform._util import progress, resources
from trtconform.errors import BuildError, PeerStopped, SetupError
from trtconform.processes import job, rounds
from trtconform.processes.executor import Executor, WorkerLost
from trtconform.status import Status

pytestmark = pytest.mark.fresh
LONG = 60


@pytest.fixture(scope="module")
def one():
    with Executor() as executor:
        yield executor


@pytest.fixture(scope="module")
def two():
    with Executor(ranks=2) as executor:
        yield executor


def pids(executor):
    return executor.call(os.getpid, timeout=LONG)


def await_end(pid):
    deadline = time.monotonic() + 10
    while Path(f"/proc/{pid}").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_closures_and_large_values_travel_both_ways(one, tmp_path, monkeypatch):
    data = os.urandom(1 << 20) * 64
    assert one.call(lambda tail: data + tail, b"!", timeout=math.inf) == [data + b"!"]
    (tmp_path / "late_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert one.call(lambda: (__import__("late_module").VALUE, Path.cwd()), timeout=LONG) == [(7, tmp_path)]


def test_errors_come_back_and_cost_no_process(one):
    class Picky(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fail(make_error):
        raise make_error()

    before = pids(one)
    with pytest.raises(BuildError, match="no such layer") as caught:
        one.call(fail, lambda: BuildError("no such layer", failure=Status.BUILD_ERROR), timeout=LONG)
    assert caught.value.failure == Status.BUILD_ERROR
    with pytest.raises(KeyError, match="in fail"):
        one.call(fail, KeyError, timeout=LONG)
    with pytest.raises(RuntimeError, match="Picky: ab"):
        one.call(fail, lambda: Picky("a", "b"), timeout=LONG)
    with pytest.raises(TypeError, match="pickle"):
        one.call(threading.Lock, timeout=LONG)
    with pytest.raises(TypeError, match="pickle"):
        one.call(id, threading.Lock(), timeout=LONG)
    assert pids(one) == before


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: ctypes.string_at(0), "the process was killed by SIGSEGV (Segmentation fault)"),
        (lambda: os._exit(0), "the process exited with code 0"),
        (lambda: sys.exit(0), "the process exited with code 0"),
    ],
    ids=["segfault", "os._exit", "sys.exit"],
)
def test_a_crash_costs_one_job(one, action, cause):
    def crash():
        job.stage("building")
        print("last words")
        action()

    with pytest.raises(WorkerLost) as caught:
        one.call(crash, timeout=LONG)
    assert str(caught.value).startswith(f"{cause}\nlast words")
    assert caught.value.failure == Status.CRASHED
    assert caught.value.stage == "building"
    assert one.call(abs, -1, timeout=LONG) == [1]


def test_each_stage_has_its_own_clock(one):
    def stuck():
        job.stage("slow", LONG)
        time.sleep(1.5)
        job.stage("stuck", 0.2)
        signal.pause()

    with pytest.raises(WorkerLost, match=r"^did not finish in 0\.2 s$") as caught:
        one.call(stuck, timeout=1)
    assert caught.value.failure == Status.TIMED_OUT
    assert caught.value.stage == "stuck"
    assert "in stuck" in caught.value.stacks


def test_a_process_that_retires_or_dies_while_idle_is_replaced(one):
    (first,) = pids(one)
    assert one.call(job.retire, timeout=LONG) == [None]
    await_end(first)
    (second,) = pids(one)
    os.kill(second, signal.SIGKILL)
    await_end(second)
    time.sleep(0.3)
    assert pids(one) != [second]


def test_progress_reaches_the_parent(one):
    steps = []
    with progress.sent_to(steps.append):
        one.call(progress.report, "building", timeout=LONG)
    with progress.sent_to(steps.append, follow_workers=False):
        one.call(progress.report, "hidden", timeout=LONG)
        progress.report("counting")
    assert steps == ["building", "counting"]


def test_outside_a_worker_the_job_functions_do_nothing():
    job.retire()
    job.stage("building")
    job.give_up("failed")
    assert job.world().size == 1


def test_ranks_answer_in_order_and_share_the_cores(two):
    assert two.call(lambda: job.world().comm.scan(job.world().rank + 1), timeout=LONG) == [1, 3]
    threads = two.call(os.getenv, "OMP_NUM_THREADS", timeout=LONG)
    assert 1 <= int(threads[0]) <= max(1, resources.cores() // 2)


def on_rank_1(action):
    def work():
        if job.world().rank == 1:
            return action()
        try:
            job.world().barrier()
        except PeerStopped as error:
            return str(error)

    return work


def test_the_error_of_one_rank_frees_the_others(two):
    def work():
        assert job.world().rank == 0, "no data here"
        job.world().barrier()

    before = pids(two)
    with pytest.raises(AssertionError, match="no data here"):
        two.call(work, timeout=LONG)
    waiter, _ = two.call(on_rank_1(lambda: job.give_up("could not build")), timeout=LONG)
    assert "rank 1 could not build" in waiter
    assert pids(two) == before


def test_a_lost_rank_is_named(two):
    with pytest.raises(WorkerLost, match=r"^rank 1 was killed by SIGABRT"):
        two.call(on_rank_1(os.abort), timeout=LONG)
    with pytest.raises(WorkerLost, match=r"^rank 1 did not finish in 1 s"):
        two.call(lambda: job.world().rank and signal.pause(), timeout=1)


def test_an_error_is_not_hidden_by_the_hang_that_it_causes(two, monkeypatch):
    monkeypatch.setattr(rounds, "GRACE_SECONDS", 0.2)
    with pytest.raises(ZeroDivisionError):
        two.call(lambda: 1 / job.world().rank and signal.pause(), timeout=math.inf)
    assert len(pids(two)) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prepare": os.abort}, "SIGABRT"),
        ({"prepare": lambda: __import__("not_installed_here")}, "not_installed_here"),
        ({"python": "/bin/false"}, "exited with code 1"),
        ({"python": "/no/such/python"}, "/no/such/python"),
    ],
    ids=["crash", "error", "python", "no python"],
)
def test_a_worker_that_cannot_start(options, cause):
    with Executor(**options) as executor, pytest.raises(SetupError, match=cause):
        pids(executor)


def test_jobs_run_side_by_side_and_closing_ends_them(tmp_path, monkeypatch):
    def meet(name):
        (tmp_path / name).touch()
        while not (tmp_path / "a").exists() or not (tmp_path / "b").exists():
            time.sleep(0.01)
        return os.getpid(), os.environ["PREPARED"]

    monkeypatch.setenv("TRTCONFORM_CACHE", str(tmp_path / "cache"))
    with ThreadPoolExecutor(1) as thread:
        with Executor(processes=2, prepare=lambda: os.environ.update(PREPARED="yes")) as executor:
            answers = dict(executor.map(lambda name: executor.call(meet, name, timeout=LONG)[0], "ab"))
            endless = thread.submit(executor.call, signal.pause, timeout=math.inf)
            time.sleep(0.1)
        assert isinstance(endless.exception(LONG), CancelledError)
    assert list(answers.values()) == ["yes", "yes"]
    for pid in answers:
        await_end(pid)
    assert not list((tmp_path / "cache").glob("scratch*"))
