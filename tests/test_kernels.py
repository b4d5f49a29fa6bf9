"""The Triton kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""

import os

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fixtures.plugins.flash import case as flash
from fixtures.plugins.scatter import case as scatter
from trtconform import Precision, check_plugin
from trtconform._util import tensors
from trtconform.backends import machine
from trtconform.backends.tensorrt.types import type_name
from trtconform.compare.assess import assess
from trtconform.tools.contract.trials import TrialMaker

DEVICE = "cuda" if machine.gpus() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
# The interpreter multiplies the bits of bf16 operands, and truncates where the GPU rounds.
PRECISIONS = [Precision.FP32, Precision.FP16, *[Precision.BF16] * (DEVICE == "cuda")]


def on_device(array):
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8).copy()).to(DEVICE)
    dtype = getattr(torch, array.dtype.name)
    return raw.view(dtype).reshape(array.shape) if array.size else torch.empty(array.shape, dtype=dtype, device=DEVICE)


def addresses(*operands):
    return [each.data_ptr() or 16 for each in operands]  # an empty tensor has none


def trial_of(plugin, operands, fields, precision):
    (trial,), _ = TrialMaker(plugin, fields, precision, (), (), by_budget=True).trials([operands])
    return trial


def unwritten(shape, dtype):
    return on_device(tensors.unwritten(shape, np.dtype(dtype)))


@pytest.mark.parametrize("kind", PRECISIONS)
@settings(max_examples=6)
@given(st.integers(1, 2), st.integers(1, 200), st.sampled_from(flash.HEAD_SIZES), st.booleans())
@example(1, 128, 64, False)
@example(1, 129, 128, True)
@example(1, 127, 64, True)
def test_flash_attention(kind, batch, length, head_size, causal):
    from fixtures.plugins.flash.kernel import attend

    shape, fields = (batch, 2, length, head_size), flash.flash_fields(2, head_size, causal)
    trial = trial_of(flash.FLASH_ATTENTION, flash.operands(shape), fields, kind)
    result = unwritten(shape, kind.dtype)
    operands = [*map(on_device, trial.inputs), result]
    attend(addresses(*operands), type_name(kind.dtype), shape, fields["softmax_scale"], causal, 0)
    assess({"0": result}, trial.expectation).require("flash attention")


@pytest.mark.parametrize("kind", PRECISIONS)
@settings(max_examples=10)
@given(st.integers(1, 1100), st.integers(0, 2100), st.sampled_from([1, 3, 5, 130]))
@example(1, 1, 1)
@example(3, 0, 3)
@example(1024, 1024, 1)
def test_scatter_add(kind, nodes, edges, width):
    from fixtures.plugins.scatter.kernel import scatter_add

    trial = trial_of(scatter.SCATTER_ADD, scatter.operands(nodes, edges, width), {}, kind)
    (table, sources, indices), counts = map(on_device, trial.inputs), unwritten((nodes, 1), np.int64)
    scratch = unwritten((nodes, width), np.float32)
    scatter_add(addresses(table, sources, indices, counts, scratch), type_name(kind.dtype), nodes, edges, width, 0)
    assess({"0": table, "1": counts}, trial.expectation).require("scatter-add")


def test_an_index_outside_the_table_is_left_out():
    from fixtures.plugins.scatter.kernel import scatter_add

    table, counts = torch.zeros(4, device=DEVICE), torch.zeros(4, dtype=torch.int64, device=DEVICE)
    indices = torch.tensor([0, 1, 2, 3, -5, 2**40], device=DEVICE)
    sources = torch.ones(6, device=DEVICE)
    scatter_add(addresses(table[1:], sources, indices, counts[1:]), "FLOAT", 2, 6, 1, 0)
    assert table.tolist() == counts.tolist() == [0, 1, 1, 0]


@pytest.mark.builder
@pytest.mark.parametrize(
    ("plugin", "samples", "fields"),
    [
        (scatter.SCATTER_ADD, [scatter.operands(1, 1), scatter.operands(37, 300)], {}),
        (flash.FLASH_ATTENTION, [flash.operands((1, 1, n, 64)) for n in (1, 67)], flash.flash_fields(1, 64, True)),
    ],
    ids=["scatter", "flash"],
)
@pytest.mark.slow
def test_the_plugins_around_the_kernels_keep_the_contract(plugin, samples, fields):
    report = check_plugin(plugin, samples, fields, precision="fp16", device=DEVICE)
    assert report.passed and len(report.kept) >= 14, str(report)
