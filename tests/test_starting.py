"""Starting and stopping: under launchers, beside other plugins, with paths anywhere, and on a signal."""

import signal
import sys
import time

import projects
import pytest
from projects import PYTEST, Project

from trtconform._util.cache import Cache
from trtconform.pytest_plugin.options import PATH_FLAGS

ON_TWO_RANKS = "import pytest\n@pytest.mark.ranks(2)\ndef test_ours(world): assert world.size == 2\n"
FAILS_ON_RANK_1 = "def test_own():\n    from mpi4py import MPI\n    assert MPI.COMM_WORLD.rank != 1\n"


def test_a_process_that_a_run_leaves_behind_is_noticed(project, monkeypatch):
    monkeypatch.setattr(projects, "EXIT_SECONDS", 0.1)
    with pytest.raises(AssertionError, match="left processes behind"):
        project.run(["sh", "-c", "sleep 60 & sleep 0.1"])


class TestUnderMpirun:
    def test_tests_that_do_not_use_it_run_on_every_rank_by_themselves(self, project):
        project.write("test_ours.py", ON_TWO_RANKS)
        project.write("test_own.py", FAILS_ON_RANK_1)
        run = project.pytest("-k", "test_own", launch=2)
        assert run.code == 1
        assert run.output.count("test session starts") == 2
        assert not (project.folder / "reports").exists()

    def test_a_projects_own_mpi_tests_run_on_every_rank_beside_ours(self, project):
        project.write("conftest.py", "import os\nRANK = os.getenv('PMI_RANK') or os.getenv('OMPI_COMM_WORLD_RANK')\n")
        project.write("test_own.py", FAILS_ON_RANK_1)
        project.write(
            "test_more.py",
            """
            import os, pytest
            from conftest import RANK
            from mpi4py import MPI

            def launched(): return bool({"PMI_RANK", "OMPI_COMM_WORLD_RANK"} & set(os.environ))

            @getattr(pytest.mark, "ra" + "nks")(2)
            def test_ours(): assert not launched()

            @pytest.mark.skipif(MPI.COMM_WORLD.size < 2, reason="needs mpirun")
            def test_all_are_there(): assert launched() and MPI.COMM_WORLD.allgather(RANK) == ["0", "1"]

            @pytest.mark.skipif(MPI.COMM_WORLD.rank == 0, reason="for the others")
            def test_not_on_rank_0(): pass
            """,
        )
        run = project.pytest(launch=2)
        assert run.code == 1
        assert run.outcomes == {
            "test_ours[2ranks]": "passed",
            "test_all_are_there": "passed",
            "test_not_on_rank_0": "passed",
            "test_own": "failed",
        }
        assert run.test("test_own")["message"].startswith("rank 1: AssertionError: assert 1 != 1")

    def test_a_test_that_exists_only_on_several_ranks_is_not_dropped_in_silence(self, project):
        project.write("test_ours.py", "def test_ours(world): pass\n")
        project.write("test_own.py", "from mpi4py import MPI\nif MPI.COMM_WORLD.size > 1:\n    def test_own(): pass\n")
        run = project.pytest(launch=2)
        assert run.code == 1
        assert "test_own.py::test_own is collected only on the launcher's ranks" in run.output
        assert "Run it under a separate mpirun" in run.output

    def test_tests_that_use_it_only_on_several_ranks_are_told_what_to_add(self, project):
        project.write(
            "test_it.py", "from mpi4py import MPI\nif MPI.COMM_WORLD.size > 1:\n    def test_it(world): pass\n"
        )
        run = project.pytest(launch=2)
        assert run.code == 4
        assert "Add --trtconform-ranks=2" in run.output


def test_torchrun_is_refused(project):
    pytest.importorskip("torch")
    project.write("test_it.py", ON_TWO_RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = project.run([*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2", "-m", "pytest"])
    assert run.code != 0
    assert "cannot run under torchrun" in run.output


class TestPathsOutsideTheProject:
    @pytest.fixture
    def home(self, tmp_path):
        """Its tests run only if pytest finds its configuration and its conftest.py."""
        home = Project(tmp_path / "home")
        home.write("pytest.ini", "[pytest]\ntestpaths = checks\npython_functions = check_*\n")
        home.write(
            "conftest.py", "def pytest_addoption(parser):\n    parser.addoption('--mine', action='store_true')\n"
        )
        home.write("checks/test_it.py", "import pytest\n@pytest.mark.ranks(1, 2)\ndef check_it(world): pass\n")
        Project(tmp_path / "other")
        return home

    def test_every_option_leaves_the_rootdir_alone(self, home):
        other = home.folder.parent / "other"
        (python := home.folder.parent / "other-python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        python.chmod(0o755)
        paths = {flag: str(python if flag.endswith("python") else other) for flag in sorted(PATH_FLAGS)}
        arguments = [word for pair in paths.items() for word in pair]
        home.write("checks/test_it.py", "def check_it(): pass\n")
        home.write(
            "checks/conftest.py",
            """
            def pytest_sessionstart(session):
                paths = [value for value in vars(session.config.option).values() if "/other" in str(value)]
                print(f"{len(paths)} options in {session.config.rootpath}, for {session.config.args}")
            """,
        )
        for spelling in (arguments, [f"{flag}={path}" for flag, path in paths.items()]):
            run = home.run([*PYTEST, "--mine", "--trtconform-backend=cpu", *spelling])
            assert f"{len(PATH_FLAGS) // 2} options in {home.folder}, for ['checks']" in run.output

    def test_a_report_folder_works_before_and_after_it_exists(self, home):
        folder = home.folder.parent / "new"
        assert "2 passed" in home.pytest("--mine", "--report-dir", str(folder)).output
        (folder / "results.json").unlink()
        assert "2 passed" in home.pytest("--mine", "--report-dir", str(folder), launch=2).output
        (folder / "results.json").unlink()
        assert "1 passed" in home.pytest("--ranks=1", environment={"PYTEST_ADDOPTS": f"--report-dir {folder}"}).output
        assert (folder / "results.json").exists()

    def test_a_projects_own_flag_of_the_same_name_keeps_its_meaning(self, project):
        project.write(
            "conftest.py", "def pytest_addoption(parser):\n    parser.addoption('--baseline', action='count')\n"
        )
        project.write("a/test_a.py", "def test_a(request): assert request.config.option.baseline == 1\n")
        project.write("b/test_b.py", "def test_b(): assert False\n")
        assert project.pytest("--baseline", "a").code == 0


class TestBesideOtherPlugins:
    def test_coverage_counts_the_lines_of_every_rank(self, project):
        project.write("branches.py", "def of(rank):\n    if rank:\n        return 'one'\n    return 'zero'\n")
        project.write(
            "test_it.py",
            "import branches, pytest\n@pytest.mark.ranks(2)\ndef test_it(world): branches.of(world.rank)\n",
        )
        run = project.pytest("--cov=branches", "--cov-fail-under=100")
        assert run.code == 0
        assert "Total coverage: 100.00%" in run.output
        assert [path.name for path in project.folder.glob(".coverage*")] == [".coverage"]

    def test_a_plugin_may_shuffle_the_tests(self, project):
        project.write(
            "conftest.py", "import random\ndef pytest_collection_modifyitems(items):\n    random.shuffle(items)\n"
        )
        project.write(
            "test_it.py",
            """
            import pytest
            @pytest.mark.ranks(2)
            @pytest.mark.parametrize("number", range(12))
            def test_it(world, number): assert world.allgather(number) == [number, number]
            """,
        )
        run = project.pytest()
        assert run.code == 0
        assert list(run.outcomes.values()) == ["passed"] * 12


BUSY_COMMAND = """
import ctypes, pathlib, signal, sys, time
from trtconform._util.cache import Cache
from trtconform.cli import main, termination
from trtconform.processes.executor import Executor

def in_worker():
    with Cache().scratch():
        pathlib.Path("busy").touch()
        time.sleep(999)

def waits_for_a_worker(arguments):
    with Cache().scratch(), Executor() as executor:
        executor.call(in_worker, timeout=999)

def stays_in_c(arguments):
    termination.GRACE_SECONDS = 0.2
    with Cache().scratch(), Executor() as executor:
        executor.call(id, 0, timeout=999)
        pathlib.Path("busy").touch()
        ctypes.CDLL(None).pthread_mutex_lock(mutex := ctypes.create_string_buffer(64))
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

main._dispatch = globals()[sys.argv[1]]
sys.exit(main.main([]))
"""


@pytest.mark.fresh
class TestSignals:
    def signalled(self, project, work, number):
        project.write("command.py", BUSY_COMMAND)
        process = project.start([sys.executable, "command.py", work], {"TRTCONFORM_CACHE": "cache"})
        project.await_files("busy")
        time.sleep(0.1)
        assert len(list(project.folder.glob("cache/scratch-*"))) >= 2
        process.send_signal(number)
        return project.finish(process)

    @pytest.mark.parametrize("work", ["waits_for_a_worker", "stays_in_c"])
    def test_sigterm_ends_the_workers_and_removes_the_scratch_folders(self, project, work):
        run = self.signalled(project, work, signal.SIGTERM)
        assert run.code == 128 + signal.SIGTERM
        assert run.output == ""
        assert not list(project.folder.glob("cache/scratch-*"))

    def test_the_next_run_removes_what_a_killed_one_left(self, project):
        self.signalled(project, "waits_for_a_worker", signal.SIGKILL)
        assert list(project.folder.glob("cache/scratch-*"))
        with Cache(project.folder / "cache").scratch() as folder:
            assert list(project.folder.glob("cache/scratch-*")) == [folder.parent]
            code = "from trtconform._util.cache import Cache\nwith Cache().scratch(): pass"
            assert project.run([sys.executable, "-c", code], {"TRTCONFORM_CACHE": "cache"}).code == 0
            assert folder.is_dir()
