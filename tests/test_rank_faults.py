"""Each fault strikes rank 1 alone. With --all-rank-faults: under mpirun and self-started, with MPICH and Open MPI."""

import signal
from types import SimpleNamespace

import pytest
from projects import PYTEST, find_mpi

HEAD = """
import atexit, ctypes, os, signal, time
import pytest
from mpi4py import MPI

pytestmark = pytest.mark.ranks(2)
ON_RANK_1 = MPI.COMM_WORLD.rank == 1

def test_before(world):
    assert world.comm.allreduce(world.rank + 1) == 3
"""
TAIL = """
def test_after(world):
    assert world.comm.allreduce(10 * world.rank + 10) == 30
"""
BEFORE, FAULT, AFTER = "test_before[2ranks]", "test_fault[2ranks]", "test_after[2ranks]"
SETUPS = ("mpich-mpirun", "mpich-self-started", "openmpi-mpirun", "openmpi-self-started")
MPICH_MPIRUN, MPICH_SELF, OPEN_MPI_MPIRUN, OPEN_MPI_SELF = SETUPS
usually = pytest.mark.usually


@pytest.fixture(params=SETUPS)
def setup(request):
    return request.param


@pytest.fixture
def ranks(project, setup, request):
    library = setup.partition("-")[0]
    mpi = find_mpi(library)
    launched = setup.endswith("mpirun")
    # Where new interpreters are dear, the launcher's ranks are taken over without a collection apart.
    at_once = ["--trtconform-ranks=2"] if launched and request.node.get_closest_marker("fresh") else []

    def run(body, *arguments):
        project.write("test_it.py", HEAD + body + TAIL)
        result = project.pytest(*arguments, *at_once, mpi=mpi, launch=2 if launched else 0)
        assert result.code != 0
        assert result.results["exit_code"] == 1
        assert result.output.count("test session starts") == 1
        return result

    after_a_loss = "not run" if launched else "passed"
    return SimpleNamespace(run=run, after_a_loss=after_a_loss, library=library, mpi=mpi, launched=launched)


@usually(MPICH_MPIRUN, OPEN_MPI_SELF)
def test_failures_that_the_processes_survive(ranks):
    run = ranks.run("""
@pytest.fixture
def broken(world):
    assert world.rank == 0, "no data here"

def test_assertion(world):
    print(f"hello from {world.rank}")
    assert world.rank == 0

def test_exception(world):
    if world.rank == 1:
        raise KeyError("lost")
    world.comm.allreduce(1000)

def test_fixture(world, broken):
    world.comm.Barrier()

def test_skip(world):
    if world.rank == 1:
        pytest.skip("not me")
    world.comm.bcast(1)

def test_left_early(world):
    if world.rank == 0:
        world.comm.recv(source=1)

def test_other_call(world):
    world.comm.Barrier() if world.rank else world.comm.allgather(0)

def test_everywhere(world):
    world.comm.send("stale", 1 - world.rank)
    assert "a" == "b"

def test_nothing_stale(world):
    world.comm.Barrier()
    assert not world.comm.Iprobe()
""")
    expected = {
        "test_assertion": ("failure", "rank 1: assert 1 == 0"),
        "test_exception": ("failure", "rank 1: KeyError: 'lost'"),
        "test_fixture": ("error", "rank 1: AssertionError: no data here"),
        "test_skip": ("failure", "rank 1 skipped (not me) while rank 0 went on"),
        "test_left_early": ("failure", "was waiting in recv, but rank 1 finished the test without it"),
        "test_other_call": ("failure", "rank 0 allgather, rank 1 Barrier"),
        "test_everywhere": ("failure", "ranks 0, 1: AssertionError"),
    }
    for name, (tag, cause) in expected.items():
        assert cause in run.junit[f"{name}[2ranks]"][tag]
    assert [name for name, tags in run.junit.items() if not tags] == [BEFORE, "test_nothing_stale[2ranks]", AFTER]
    assert "[rank 1]\nhello from 1" in run.output
    assert "PeerStopped" not in run.test("test_exception[2ranks]")["message"]
    assert run.test("test_everywhere[2ranks]")["message"].count("def test_everywhere") == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        pytest.param(
            "if ON_RANK_1:\n    def test_extra(world): pass\n",
            "rank 1 collected other tests than rank 0",
            marks=usually(MPICH_MPIRUN),
        ),
        pytest.param(
            "@pytest.mark.parametrize('n', [2, 1] if ON_RANK_1 else [1, 2])\ndef test_n(world, n): pass\n",
            "rank 1 collected the same tests in another order",
            marks=usually(MPICH_SELF),
        ),
        pytest.param(
            "if ON_RANK_1:\n    import not_installed_here\n",
            "rank 1 could not collect test_it.py",
            marks=usually(MPICH_SELF),
        ),
    ],
    ids=["set", "order", "import"],
)
def test_different_collections(ranks, body, cause):
    run = ranks.run(body)
    assert cause in run.junit["collection on 2 ranks"]["error"]
    assert run.outcomes[AFTER] == ("error" if "import" in body else "passed")


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        pytest.param("ctypes.string_at(0)", "rank 1 was killed by SIGSEGV", marks=usually(OPEN_MPI_MPIRUN)),
        pytest.param("os.abort()", "rank 1 was killed by SIGABRT", marks=usually(MPICH_SELF)),
        pytest.param("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by SIGKILL", marks=usually()),
        pytest.param("os._exit(0)", "rank 1 exited with code 0", marks=usually(MPICH_MPIRUN)),
    ],
    ids=["segfault", "abort", "kill", "exit"],
)
@pytest.mark.fresh
def test_crashes(ranks, action, cause):
    run = ranks.run(f"""
def test_fault(world):
    if world.rank == 1:
        print("last words")
        {action}
    MPI.COMM_WORLD.Barrier()
""")
    assert cause in run.junit[FAULT]["failure"]
    assert "last words" in run.output
    assert run.outcomes == {BEFORE: "passed", FAULT: "failed", AFTER: ranks.after_a_loss}
    assert ("skipped" in run.junit[AFTER]) == (not run.results["finished"]) == (ranks.after_a_loss == "not run")


@pytest.mark.parametrize(
    "action",
    [
        pytest.param("time.sleep(999)", marks=usually()),
        pytest.param("MPI.COMM_WORLD.recv(source=0)", marks=usually(MPICH_SELF)),
    ],
    ids=["python", "mpi"],
)
@pytest.mark.fresh
def test_hangs(ranks, action):
    body = f"""
def stuck():
    {action}

def test_fault(world):
    if world.rank == 1:
        stuck()
    world.comm.Barrier()
"""
    run = ranks.run(body, "--rank-timeout", "2")
    first, second = run.junit[FAULT]["failure"].split("stack of rank 1")[:2]
    assert "timed out after 2 s" in first and "stack of rank 0" in first and "in test_fault" in first
    assert "in stuck" in second
    assert run.outcomes == {BEFORE: "passed", FAULT: "failed", AFTER: ranks.after_a_loss}


@pytest.mark.parametrize(
    ("when", "action", "cause"),
    [
        pytest.param("request.addfinalizer", "os.abort", "rank 1 was killed by SIGABRT", marks=usually(MPICH_MPIRUN)),
        pytest.param("request.addfinalizer", "signal.pause", "rank 1 timed out", marks=usually()),
        pytest.param("atexit.register", "os.abort", "rank 1 was killed by SIGABRT", marks=usually()),
        pytest.param("atexit.register", "signal.pause", "rank 1 timed out", marks=usually(MPICH_MPIRUN)),
    ],
    ids=["teardown-abort", "teardown-hang", "exit-abort", "exit-hang"],
)
@pytest.mark.fresh
def test_faults_at_the_end(ranks, when, action, cause):
    body = f"""
def test_fault(world, request):
    if world.rank == 1:
        {when}({action})
"""
    run = ranks.run(body, "--rank-timeout", "2")
    blamed = AFTER if when == "atexit.register" else FAULT
    error = run.junit[blamed]["error"]
    if (when, action) == ("atexit.register", "signal.pause"):  # rank 0 waits for rank 1 in MPI_Finalize
        assert "timed out while exiting" in error and "stack of rank 1" in error
    else:
        assert cause in error
    assert run.outcomes[blamed] == "error"


@usually(MPICH_SELF)
def test_an_engine_for_another_rank_count(ranks):
    body = """
import onnx
from trtconform.parallel.collectives import Collective

def test_fault(world, build_engine):
    ports = [[onnx.helper.make_tensor_value_info(name, 1, [4])] for name in "xy"]
    node = Collective("all_reduce", 4 if world.rank == 1 else 2, "sum").node("x", "y")
    build_engine(onnx.helper.make_model(onnx.helper.make_graph([node], "sum", *ports)))
"""
    run = ranks.run(body, "--precision", "fp32")
    cause = "rank 1: RankError: the graph's all_reduce is made for 4 ranks, but this test runs on 2"
    assert cause in run.junit["test_fault[fp32-2ranks]"]["failure"]
    assert run.outcomes[AFTER] == "passed"


@usually(MPICH_MPIRUN)
@pytest.mark.fresh
def test_ranks_that_skip_the_end_of_mpi_hide_no_failure(ranks):
    run = ranks.run("def test_fault(world):\n    atexit.register(os._exit, 0)\n    assert False\n")
    assert run.outcomes[FAULT] == "failed"


@usually(MPICH_MPIRUN, MPICH_SELF)
def test_a_launcher_of_another_mpi(project, ranks):
    command = ranks.mpi.launcher
    environment = find_mpi("openmpi" if ranks.library == "mpich" else "mpich").environment
    project.write("test_it.py", HEAD + TAIL)
    if ranks.launched:
        run = project.run([*command, "-n", "2", *PYTEST, "--junitxml=junit.xml"], environment)
    else:
        run = project.pytest(environment=environment | {"TRTCONFORM_MPIEXEC": command[0]})
    assert run.code != 0
    assert "the launcher and the MPI library do not match" in run.junit[BEFORE]["error"]
    assert run.outcomes == {BEFORE: "error", AFTER: "not run"}


def test_a_known_failure_does_not_wait_for_the_timeout(project):
    body = "def test_fault(world):\n    assert world.rank == 0\n    MPI.COMM_WORLD.Barrier()\n"
    project.write("test_it.py", HEAD + body + TAIL)
    project.write("conftest.py", "from trtconform.processes import rounds\nrounds.GRACE_SECONDS = 0.5\n")
    run = project.pytest("--rank-timeout", "0")
    message = run.test(FAULT)["message"]
    assert message.startswith("rank 1: assert 1 == 0") and "rank 0 had not stopped" in message
    assert run.outcomes[AFTER] == "passed"


@usually(MPICH_SELF, OPEN_MPI_MPIRUN)
@pytest.mark.fresh
def test_ctrl_c(project, ranks):
    body = "def test_fault(world):\n    open(f'running{world.rank}', 'w').close()\n    time.sleep(999)\n"
    project.write("test_it.py", HEAD + body + TAIL)
    launcher = [*ranks.mpi.launcher, "-n", "2"] if ranks.launched else []
    patient = {"OMPI_MCA_odls_base_sigkill_timeout": "4"}  # by default, a busy machine has one second for the reports
    process = project.start([*launcher, *PYTEST, "--junitxml=junit.xml"], ranks.mpi.environment | patient)
    project.await_files("running*", 2)
    process.send_signal(signal.SIGINT)
    run = project.finish(process)
    assert run.code != 0
    assert run.outcomes == {BEFORE: "passed", FAULT: "not run", AFTER: "not run"}
    assert not run.results["finished"]
    assert run.junit[BEFORE] == {}


@pytest.mark.fresh
def test_a_run_that_its_launcher_kills_leaves_no_green_report(project):
    project.write("test_it.py", HEAD + TAIL)
    assert project.pytest().code == 0
    project.write("test_it.py", HEAD + "def test_fault(world):\n    MPI.COMM_WORLD.Abort(3)\n" + TAIL)
    run = project.pytest(launch=2)
    assert run.code != 0
    assert any(run.junit.values())
    assert not run.results["finished"]


@pytest.mark.gpu
@pytest.mark.parametrize("launch", [2, 0], ids=["mpirun", "self-started"])
@pytest.mark.fresh
def test_a_hang_in_nccl(project, launch):
    body = """
@pytest.mark.precisions("fp32")
def test_fault(world, build_engine, trtconform_backend):
    import nccl.core, torch

    communicator = trtconform_backend.communicators.of(world)
    if world.rank == 1:
        data = torch.ones(8, device="cuda")
        communicator.native.allreduce(data, data, nccl.core.SUM)
        torch.cuda.synchronize()
"""
    project.write("test_it.py", HEAD + body + TAIL)
    run = project.pytest("--rank-timeout", "20", launch=launch)
    failure = run.junit["test_fault[fp32-2ranks]"]["failure"]
    assert run.code != 0
    assert "rank 1 timed out" in failure and "in synchronize" in failure
    assert run.outcomes[AFTER] == ("not run" if launch else "passed")
