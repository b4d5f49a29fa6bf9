"""Under a scheduler, and with a GPU for each rank."""

import pytest
import zoo
from onnx import TensorProto, helper
from projects import PYTEST, find_mpi

from trtconform.backends import machine
from trtconform.cli.main import main
from trtconform.parallel.collectives import Collective

ALLOCATION = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOBID": "7",
    "SLURM_NODELIST": "127.0.0.[1-2]",
    "SLURM_JOB_NODELIST": "127.0.0.[1-2]",
    "SLURM_NNODES": "2",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_TASKS_PER_NODE": "1(x2)",
}
"""What salloc -N2 -n2 sets, with two addresses of this machine for the nodes."""
ON_TWO_RANKS = "import pytest\n@pytest.mark.ranks(2)\ndef test_it(world): assert world.local.size == 2\n"
BUILDS = "import pytest\n@pytest.mark.ranks(1, {})\n@pytest.mark.precisions('fp16')\ndef test_it(build_engine): pass\n"


@pytest.mark.parametrize("library", ["mpich", "openmpi"])
def test_self_started_ranks_stay_on_this_machine_in_an_allocation(project, library):
    project.write("test_it.py", ON_TWO_RANKS)
    assert project.pytest(mpi=find_mpi(library), environment=ALLOCATION).code == 0


def test_srun_without_pmi_is_told_the_option(project):
    """All that such an srun gives a rank is these variables."""
    project.write("test_it.py", ON_TWO_RANKS)
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    run = project.run([*PYTEST, "--trtconform-ranks=2"], find_mpi("mpich").environment | step)
    assert run.code == 1
    assert "srun --mpi=pmix" in run.test("[2ranks]")["message"]


def test_pytest_refuses_more_ranks_than_gpus(project):
    project.write("test_it.py", BUILDS.format(len(machine.gpus()) + 2))
    run = project.pytest("--no-gpu-sharing")
    assert run.code == 4
    assert run.output.count("--no-gpu-sharing: ") == 1
    assert project.pytest("--no-gpu-sharing", "--ranks=1").code == 0


@pytest.mark.skipif(len(machine.gpus()) > 1, reason="there are enough GPUs")
def test_check_refuses_more_ranks_than_gpus(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [4])] for name in "xy"]
    graph = helper.make_graph([Collective("all_reduce", 2, "sum").node("x", "y")], "sum", *ports)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    assert main(["check", str(zoo.saved(model, tmp_path)), "--precision=fp16", "--no-gpu-sharing"]) == 2
    assert "--no-gpu-sharing: " in capsys.readouterr().err


@pytest.mark.gpu
def test_a_launchers_ranks_on_one_gpu_are_refused(project):
    project.write("test_it.py", BUILDS.format(2))
    run = project.pytest("--no-gpu-sharing", launch=2, environment={"CUDA_VISIBLE_DEVICES": "0"})
    assert run.outcomes == {"test_it[fp16-1rank]": "passed", "test_it[fp16-2ranks]": "error"}
    assert "some of the 2 ranks are on the same GPU" in run.test("2ranks]")["message"]
