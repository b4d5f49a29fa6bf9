"""The pytest plugin, as a user's project meets it."""

import json

import numpy as np
import pytest
from projects import PYTEST, Project, find_mpi

from trtconform.processes.launched import Launch, detect, without_launcher

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
STRANGER = """
import sys
import pytest

@pytest.fixture
def world(): return "ours"

@pytest.fixture
def golden(): return "ours"

@pytest.mark.parametrize("precision", [1, 2])
def test_it(request, precision, world, golden):
    assert (world, golden, request.config.getoption("--backend")) == ("ours", "ours", "postgres")
    assert not {"numpy", "onnx", "mpi4py", "torch"} & set(sys.modules)
"""


@pytest.mark.fresh
@pytest.mark.parametrize("launch", [0, 2])
def test_a_project_that_does_not_use_it_notices_nothing(project, launch):
    project.write("conftest.py", "def pytest_addoption(parser):\n    parser.addoption('--backend')\n")
    project.write("test_it.py", STRANGER)
    project.write("deep/conftest.py", "def pytest_addoption(parser):\n    parser.addoption('--size')\n")
    project.write("deep/test_deep.py", "def build_engine(): 'no trtconform, and no mark.ranks'")
    run = project.pytest("--backend", "postgres", launch=launch)
    assert run.code == 0 and run.output.count("2 passed") == max(1, launch)
    assert "trtconform" not in run.output.replace("trtconform-", "")
    assert not (project.folder / "reports").exists()


def test_ids_name_precision_and_ranks(project):
    project.write("test_it.py", "import pytest\n@pytest.mark.ranks(1, 2, on_request=8)\ndef test_it(precision): pass\n")

    def ids(*arguments):
        lines = project.pytest("--collect-only", "-q", *arguments).output.splitlines()
        return [line.partition("[")[2][:-1] for line in lines if "::" in line]

    assert ids() == [f"{name}-{ranks}" for name in ("fp32", "fp16", "bf16") for ranks in ("1rank", "2ranks")]
    assert ids("--precision", "TF32, fp16,", "--ranks=8") == ["tf32-8ranks", "fp16-8ranks"]


@pytest.mark.parametrize(
    ("arguments", "launch", "message"),
    [
        ("--precision fp64", 0, "unknown precision 'fp64'"),
        ("--ranks 0", 0, "not a whole number from 1 to 1024"),
        ("--rank-timeout soon", 0, "not a number of seconds"),
        ("--backend tensorrt", 0, "needs an NVIDIA GPU"),
        ("--size full", 0, "--size full needs the tensorrt backend"),
        ("--report-dir test_it.py/reports", 0, "cannot write"),
        ("", 3, "the launcher started 3 ranks, but these tests run on 2"),
        ("--ranks 2,4", 2, "--ranks asks for 4 ranks"),
        ("--pdb", 0, "--pdb and --trace cannot reach the tests that run on 2 ranks"),
        ("-n 2", 2, "pytest-xdist cannot use a launcher's ranks"),
        ("--precision fp32,tf32", 2, "tf32 needs processes of its own"),
    ],
)
def test_what_cannot_be_done_is_one_usage_error(project, arguments, launch, message):
    project.write("test_it.py", "import pytest\n@pytest.mark.ranks(1, 2)\ndef test_it(precision): pass\n")
    run = project.pytest(*arguments.split(), launch=launch, environment=NO_GPU)
    assert run.code == 4 and run.output.count(message) == 1 and "Traceback" not in run.output


SELECTION = """
import os, pathlib, pytest
pytestmark = pytest.mark.ranks(2)

@pytest.mark.parametrize("name", "abc")
def test_it(world, name):
    with open(f"log{world.rank}", "a") as log:
        print(name, os.getpid(), file=log)
    assert (name, world.rank) != ("b", 1)
"""


@pytest.mark.parametrize("launch", [0, 2])
def test_x_k_and_lf_work_and_ranks_are_reused(project, launch):
    project.write("test_it.py", SELECTION)

    def ran(*arguments):
        code = project.pytest(*arguments, launch=launch).code
        names, pids = zip(*map(str.split, (project.folder / "log1").read_text().splitlines()), strict=True)
        (project.folder / "log1").unlink()
        assert len(set(pids)) == 1
        return code, "".join(names)

    assert ran("-x") == (1, "ab")
    assert ran("--lf") == (1, "b")
    assert ran("-k", "not b") == (0, "ac")


def test_pytests_own_features_pass_through_the_ranks(project):
    project.write(
        "test_it.py",
        """
        import os, time, unittest, warnings, pytest
        from trtconform.target import tf32

        @pytest.fixture(scope="module")
        def counted():
            with open("setups", "a") as file: print("once", file=file)

        def test_local(counted, world): assert (world.size, world.comm.allreduce(5)) == (1, 5)

        @pytest.mark.ranks(2)
        class TestRanks:
            def test_talks(self, counted, world, record_property):
                warnings.warn("careful", DeprecationWarning)
                record_property("answer", 42)
                os.write(1, b"from C <&>\\n")
                time.sleep(1.5)
            def test_capsys(self, counted, capsys):
                print("mine")
                assert capsys.readouterr().out == "mine\\n"
            def test_skips(self): pytest.skip("everywhere")
            @pytest.mark.xfail(strict=True, reason="known")
            def test_xfail(self, world):
                assert world.rank == 0
                world.barrier()
            @pytest.mark.xfail(strict=True)
            def test_xpass(self): pass

        @pytest.mark.ranks(2)
        class TestCase(unittest.TestCase):
            def test_unittest(self):
                from mpi4py import MPI
                assert MPI.COMM_WORLD.size == 2

        @pytest.mark.ranks(1)
        def test_tf32(precision): assert tf32.enabled() == (precision == "tf32")

        def test_local_again(counted): pass
        """,
    )
    run = project.pytest("-s", "--precision=fp32,tf32", "--rank-stacks=0.7")
    others = {name: outcome for name, outcome in run.outcomes.items() if outcome != "passed"}
    assert others == {"test_skips[2ranks]": "skipped", "test_xfail[2ranks]": "xfailed", "test_xpass[2ranks]": "failed"}
    assert (project.folder / "setups").read_text() == "once\n" * 3
    for text in ("DeprecationWarning: careful", "[ranks 0, 1]\nfrom C <&>", "stack of rank 1:", "1 test: everywhere"):
        assert text in run.output
    assert 'name="answer" value="42"' in (project.folder / "junit.xml").read_text()


def test_precision_can_be_parametrized_by_hand(project):
    body = "def test_it(precision, build_engine): assert build_engine.precision == precision\n"
    project.write("test_it.py", f"import pytest\n@pytest.mark.parametrize('precision', ['bf16'])\n{body}")
    assert project.pytest().outcomes == {"test_it[bf16]": "passed"}


def test_a_crash_in_a_one_rank_test_costs_only_that_test(project):
    project.write(
        "test_it.py",
        "import os, pytest\npytestmark = pytest.mark.ranks(1)\ndef test_a(): os.abort()\ndef test_b(): pass\n",
    )
    assert project.pytest().outcomes == {"test_a[1rank]": "failed", "test_b[1rank]": "passed"}


def test_missing_mpi_is_an_error_with_a_remedy(project):
    project.write("test_it.py", SELECTION)
    run = project.pytest(environment={"MPI4PY_LIBMPI": "no-such-library.so"})
    assert run.code == 1 and "[mpi] extra" in run.test("a]")["message"]


def test_it_works_under_xdist(project):
    project.write("test_it.py", SELECTION)
    run = project.pytest("-n", "2")
    assert run.code == 1 and sorted(run.outcomes.values()) == ["failed", "passed", "passed"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4",
            ("Open MPI's launcher", 3, 8, False, 4),
        ),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", ("MPICH's launcher", 1, 2, True, 2)),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2)", ("Slurm's srun", 5, 8, False, 4)),
        (
            "PMI_RANK=1 PMI_SIZE=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2",
            ("Slurm's srun", 1, 2, True, 2),
        ),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", None),
    ],
)
def test_launchers_are_recognised(environment, expected):
    variables = dict(pair.split("=") for pair in environment.split())
    assert detect(variables) == (expected and Launch(*expected))
    site = {"OMPI_MCA_plm": "isolated", "PMIX_MCA_gds": "hash"}
    assert detect(cleaned := without_launcher(variables | site)) is None
    assert site.items() <= cleaned.items()


class TestTheShippedSuites:
    @pytest.fixture(autouse=True)
    def suites(self, project):
        project.copy_suites()

    def test_a_damaged_golden_turns_all_three_ways_red(self, project):
        (path,) = project.folder.glob("golden/attention-small/seq128/*.oracle.*")
        path.write_bytes(path.read_bytes()[:-1] + b"\0")
        self.expect_red(project, "golden damaged", "suites/single/test_attention.py")
        self.expect_red(project, "golden damaged", "suites/multi/test_sharded_attention.py", launch=2)
        self.expect_red(project, "golden damaged", "suites/benchmarks/test_latency.py", "--benchmark-only", "--ranks=1")

    def test_a_changed_weight_turns_the_suite_red(self, project):
        path = project.folder / "fixtures/attention/graph.py"
        path.write_text(path.read_text().replace("weights.output,", "weights.output * 1.0001,"))
        self.expect_red(project, "golden stale: the graph changed", "suites/single/test_attention.py")

    def expect_red(self, project, cause, *arguments, launch=0):
        only = ("--precision=bf16", "-k", "test_attention and not builds and not divide")
        run = project.pytest(*arguments, *only, launch=launch)
        assert run.code == 1
        assert "FAILED" in run.output
        assert all(cause in test["message"] for test in run.results["tests"])
        assert "Name (time in" not in run.output

    def test_a_graph_that_leaves_its_reference_stays_red_after_an_update(self, project):
        path = project.folder / "fixtures/attention/graph.py"
        path.write_text(path.read_text().replace("1e-6", "1e-5"))
        run = project.pytest("suites/single/test_attention.py", "-k", "not builds", "--update-golden")
        assert run.code == 1 and set(run.outcomes.values()) == {"failed"}
        assert "fp16.json: the graph changed" in run.output and run.results["orphans"] == []

    @pytest.mark.slow
    def test_benchmarks_are_saved_and_compared_from_one_rank(self, project):
        arguments = (
            "suites/benchmarks/test_latency.py::test_attention_latency",
            "--benchmark-only",
            "--precision=fp16",
            "--trtconform-ranks=2",
            "--benchmark-max-time=0.05",
        )
        run = project.pytest(*arguments, "--benchmark-json=b.json", "--benchmark-autosave", launch=2)
        (saved,) = json.loads((project.folder / "b.json").read_text())["benchmarks"]
        assert run.code == 0 and len(list(project.folder.glob(".benchmarks/*/*"))) == 1
        assert saved["params"] == {"precision": "fp16", "ranks": 2}
        assert saved["stats"]["data"] == run.test("[fp16-2ranks]")["timing"]["seconds"]
        assert "(NOW)" in project.pytest(*arguments, "--benchmark-compare").output

    def test_own_shapes_are_judged_and_outputs_saved(self, project):
        run = project.pytest(
            "suites/single",
            "-k",
            "not builds",
            "--precision=bf16",
            "--sequence=9",
            "--batch=3",
            "--save-outputs",
            "out",
            environment=NO_GPU,
        )
        assert run.code == 0 and "its oracle was run on the spot" in run.output
        assert run.output.count("says nothing of TensorRT's numbers") == 2
        saved = np.load(project.folder / "out/suites/single/test_attention/test_attention-bf16-1rank/seq9/output.npy")
        assert (saved.shape, saved.dtype) == ((9, 3, 128), np.float32)

    @pytest.mark.slow
    def test_ranks_on_machines_that_share_no_files(self, project):
        """MPICH's launcher takes two names of this machine for two machines."""
        other, mpi = Project(project.folder / "elsewhere"), find_mpi("mpich")
        other.copy_suites()
        for path in other.folder.glob("golden/*/*/*"):
            path.unlink()
        test = [
            *PYTEST,
            "suites/multi/test_swiglu.py",
            "--trtconform-ranks=2",
            "--precision=fp16",
            "--junitxml=junit.xml",
            "-p",
            "no:cacheprovider",
        ]
        parts = [
            ["-n", "1", "-wdir", str(each.folder), "-env", "TRTCONFORM_CACHE", str(each.folder / "cache"), *test]
            for each in (project, other)
        ]
        hosts = ["-launcher", "fork", "-hosts", "127.0.0.1,localhost"]
        run = project.run(
            [*mpi.launcher, *hosts, *parts[0], ":", *parts[1]], mpi.environment | {"TRTCONFORM_HOST": "127.0.0.1"}
        )
        assert run.code == 0 and run.outcomes["test_swiglu[fp16-2ranks]"] == "passed"
        assert {check["rank"] for check in run.test("test_swiglu[fp16-2ranks]")["checks"]} == {0, 1}
        assert not (other.folder / "reports").exists() and not (other.folder / "junit.xml").exists()
