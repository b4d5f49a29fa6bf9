"""Naming the kernels behind a slowdown."""

import json

from hypothesis import given
from hypothesis import strategies as st
from runs import entry, run, timing

from trtconform.cli.main import main
from trtconform.tools.timing.kernels import Kernel, pair_up, slowdown


def rows(*kernels):
    return [{"name": name, "nodes": nodes.split(), "seconds": micros * 1e-6} for name, nodes, micros in kernels]


def test_kernels_that_grew_appeared_or_lost_their_fusion_are_named_with_their_nodes():
    before = rows(("FcRelu_0", "fc relu", 10), ("Conv_1", "conv", 20), ("Norm_2", "norm", 5), ("Add_3", "add", 9))
    after = rows(
        ("Fc_0", "fc", 9), ("Relu_1", "relu", 7), ("Move_2", "", 4), ("Conv_3", "conv", 50), ("Norm_4", "norm", 5.1)
    )
    heading, grew, split, new = slowdown(before, after)
    assert "4 in" in heading
    assert "Conv_1 grew" in grew and grew.endswith("nodes conv")
    assert "FcRelu_0 lost its fusion" in split and split.endswith("is now Fc_0, Relu_1; nodes fc, relu")
    assert new.endswith("Move_2 appeared")


def test_kernels_without_nodes_pair_by_name_and_layers_that_are_alike_share_a_line():
    before = rows(*((f"Fc_myl0_{at}", "", 10) for at in range(12)))
    after = rows(*((f"Fc_myl0_{at + 1}", "", 15) for at in range(12)))
    heading, line = slowdown(before, after)
    assert "--profilingVerbosity=detailed" in heading
    assert "in 12 places" in line and "grew" in line


def test_a_baseline_without_kernels_is_not_taken_for_an_empty_engine():
    assert slowdown([], rows(("Fc", "fc", 1))) == ["kernels: they were not profiled on both sides"]


NODES = st.lists(st.sampled_from("uvwxyz"), max_size=3).map(tuple)
KERNELS = st.lists(st.builds(Kernel, st.sampled_from(["a0", "a1", "b0"]), NODES, st.sampled_from([1.0, 2.0])))


@given(KERNELS, KERNELS)
def test_every_kernel_is_in_exactly_one_change(before, after):
    changes = pair_up(before, after)
    assert sorted(kernel for change in changes for kernel in change.before) == sorted(before)
    assert sorted(kernel for change in changes for kernel in change.after) == sorted(after)


def test_the_gate_shows_them_in_the_terminal_and_the_page(tmp_path, capsys):
    before = timing(1e-3, kernels=rows(("FcRelu_0", "fc <relu>", 1000)))
    after = timing(2e-3, kernels=rows(("Fc_0", "fc", 900), ("Relu_1", "<relu>", 1100)))
    paths = [tmp_path / "before.json", tmp_path / "after.json"]
    for path, own in zip(paths, (before, after), strict=True):
        path.write_text(json.dumps(run(entry(timing=own))))
    assert main(["gate", *map(str, paths), "--report-dir", str(tmp_path)]) == 1
    assert "FcRelu_0 lost its fusion" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    assert "FcRelu_0 lost its fusion" in page
    assert "<relu>" not in page
