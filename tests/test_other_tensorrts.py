"""Where TensorRT's releases differ. What needs full TensorRT's libraries is tried as far as TensorRT-RTX has it."""

import numpy as np
import pytest

from trtconform import Case, GraphBuilder, Precision
from trtconform.backends import sessions
from trtconform.backends.base import BuildOptions
from trtconform.errors import Unavailable
from trtconform.target import reproducing
from trtconform.target.release import Release
from trtconform.tools import known_issues
from trtconform.tools.known_issues import FILE_NAME, Setting

MEASURED = '[[measured]]\ntensorrt = "TensorRT-RTX"\nversions = "{}"\n'
ISSUE = '[issue.a]\ntests = "test_*"\nfailure = "build error"\nreason = "why"\nversions = "0.1"\n'


def test_an_issue_is_expected_where_it_was_seen_and_possible_where_nobody_looked(tmp_path):
    (tmp_path / FILE_NAME).write_text(MEASURED.format(">=0.1, <0.3") + ISSUE)
    (issue,) = known_issues.read(tmp_path / FILE_NAME)
    names = ("TensorRT-RTX 0.1.0", "TensorRT-RTX 0.2.0", "TensorRT-RTX 0.3.0", "TensorRT 0.1.0", None)
    assert [issue.holds_in(Setting(name)) for name in names] == [True, False, False, False, False]
    assert [issue.may_hold_in(Setting(name)) for name in names] == [False, False, True, True, False]


@pytest.mark.builder
def test_on_a_version_that_was_never_measured_a_finding_is_named_and_a_pass_is_fine(project):
    tests = """
        from trtconform import Status
        from trtconform.errors import BuildError
        def test_as_found(build_plan): raise BuildError("internal", failure=Status.BUILD_ERROR)
        def test_mended(build_plan): pass
        def test_new(build_plan): raise BuildError("refused")
    """
    project.write("test_it.py", tests)
    project.write(FILE_NAME, MEASURED.format("0.1") + ISSUE)
    run = project.pytest("--precision=fp16")
    assert run.outcomes == {"test_as_found[fp16]": "xfailed", "test_mended[fp16]": "passed", "test_new[fp16]": "failed"}
    assert run.test("test_as_found[fp16]")["message"] == "a: why; never measured with this TensorRT and GPU"


@pytest.mark.builder
def test_a_collective_that_the_bindings_lack_is_unavailable():
    from trtconform.target import compat

    compat.require_collectives(["all_reduce", "all_to_all"])
    with pytest.raises(Unavailable, match="has no send"):
        compat.require_collectives(["all_reduce", "send"])


@pytest.mark.builder
def test_builds_that_time_tactics_share_a_timing_cache_and_restart_the_clock(tmp_path, monkeypatch):
    from trtconform.backends.tensorrt import building

    stages = []
    monkeypatch.setenv("TRTCONFORM_CACHE", str(tmp_path))
    monkeypatch.setattr(Release, "times_tactics", True)
    monkeypatch.setattr(sessions.job, "stage", stages.append)
    op = GraphBuilder("product")
    op("MatMul", op.input("x", [8, 8]), np.eye(8), name="y")
    graph = Case("product", op.model({"y": [8, 8]})).graph
    building.build(graph, BuildOptions(Precision.FP32, anew=True))
    assert not list(tmp_path.glob("timing/*"))
    assert "building" in stages
    building.build(graph, BuildOptions(Precision.FP32), keeps_timings=False)  # it shares its GPU
    assert not list(tmp_path.glob("timing/*"))
    building.build(graph, BuildOptions(Precision.FP32))
    (file,) = tmp_path.glob("timing/*")
    file.write_bytes(b"damaged")
    building.build(graph, BuildOptions(Precision.FP32))
    assert len(file.read_bytes()) > len(b"damaged")


@pytest.mark.parametrize(
    ("gpus", "one_machine", "names"),
    [
        ("ab", True, set()),
        ("ab", False, set()),
        ("aa", True, {"NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE"}),
        ("aabb", False, {"NCCL_HOSTID"}),
    ],
)
def test_a_bug_report_uses_the_loopback_only_for_ranks_that_share_a_gpu_on_one_machine(gpus, one_machine, names):
    settings = reproducing.nccl_settings(1, list(gpus), one_machine=one_machine)
    assert settings.keys() - {"NCCL_RUNTIME_CONNECT", "NCCL_GRAPH_REGISTER"} == names
