"""PyTorch modules as the source of a case. Each export takes a second or more, so most of these are slow."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import trtconform
from trtconform import Case, Cause, Precision, Sample, ShapeRange, Subject
from trtconform.cli.main import main
from trtconform.errors import InputError
from trtconform.prepare.conversion import exported
from trtconform.runner.worker import run_here

NETS = """
import torch
from torch import nn

class Exported(nn.Module):
    def forward(self, x):
        return x * 1.001 if torch.onnx.is_in_onnx_export() else x * 1.0

class Large(nn.Module):
    def forward(self, x):
        return torch.tanh((x * 3000).square() * 1e-7)

class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.middle = middle
        self.head = nn.Linear(14, 5)

    def forward(self, signal):
        scores = self.head(self.middle(self.stem(signal)))
        return {"scores": scores, "best": scores.argmax(-1)}

class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.key, self.head = nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20)

    def forward(self, ids, memory):
        x = self.embed(ids)
        keys = torch.cat([memory, self.key(x)], 1)
        later = torch.arange(keys.shape[1]) > torch.arange(x.shape[1])[:, None] + memory.shape[1]
        return self.head((x @ keys.mT).masked_fill(later, -1e4).softmax(-1) @ keys), keys

def example(batch=2):
    return torch.randn(batch, 4, 16, generator=torch.Generator().manual_seed(batch))

def sound(): return Net(nn.GELU()).half(), example(1)
def differs(): return Net(Exported()), example()
def overflows(): return Net(Large()), (example(),)
def branches(): return Net(Branching()), example()
def decoder(): return Decoder(), (torch.ones(2, 3).long(), torch.ones(2, 5, 8))
def misnamed(): return Net(nn.GELU()), {"x": example()}
def no_inputs(): return Net(nn.GELU())
def raises(): raise KeyError("no weights")
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    (tmp_path / "nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(function, *options):
        code = main(["check", f"nets.py:{function}", "--no-build", "--backend=cpu", *options])
        return code, " ".join("".join(capsys.readouterr()).split())

    return run


def nets():
    names = {}
    exec(NETS, names)
    return names


def test_a_module_is_exported_with_the_axes_that_vary_and_is_left_as_it_was():
    module, first = nets()["sound"]()
    case = Case("net", module, [Sample("one", {"signal": first}), Sample("three", {"signal": nets()["example"](3)})])
    result = run_here(case, Precision.FP32, "cpu")
    assert result.passed, str(result)
    assert "the export is right" in str(result)
    assert {check.output for check in result.checks if check.subject == Subject.OUTPUT} == {"scores", "best"}
    assert str(exported(case).graph.graph.inputs[0].shape) == "[batch,4,16]"
    assert {node.name.partition("/")[0] for node in exported(case).graph.graph} >= {"middle", "head"}
    assert module.training
    assert str(module.head.weight.dtype) == "torch.float16"


def test_a_fault_of_the_export_far_below_the_precision_is_found_with_its_module():
    module, signal = nets()["differs"]()
    result = run_here(Case("net", module, [Sample("x", {"signal": signal})]), Precision.BF16, "cpu")
    assert result.failed
    assert result.cause == Cause.EXPORT
    assert "first differ after the submodule middle (Exported)" in result.message


def test_the_reference_is_in_float64_whatever_the_module_casts_to():
    import torch

    from trtconform.graph.pytorch import calling

    class Casting(torch.nn.Module):
        def forward(self, x):
            return (x.float() / 3).to(torch.float16) + torch.ones(1) / 7

    outputs = calling.run(calling.Flat(Casting(), ["x"]), {"x": np.ones(1)}, torch.float64)
    assert outputs["output"].tolist() == [1 / 3 + 1 / 7]


@pytest.mark.slow
def test_check_takes_a_function_and_the_ranges_of_its_inputs(check):
    code, text = check("sound", "--precision=fp16", "--shape=signal=1x4x16,2x4x16,5x4x16")
    assert code == 0, text
    assert "batch 1 to 5; samples given, smallest" in text


@pytest.mark.slow
def test_the_precision_is_named_as_the_cause_and_the_node_by_its_module(check):
    code, text = check("overflows", "--precision=fp16")
    assert code == 1
    assert "cause: the precision: a correct fp16 engine fails too" in text
    assert "'middle/" in text


@pytest.mark.parametrize(
    ("function", "message"),
    [
        pytest.param("branches", "torch.onnx cannot export Net: GuardOnDataDependent", marks=pytest.mark.slow),
        ("misnamed", "unexpected keyword argument 'x'"),
        ("no_inputs", "Return a module and its example inputs"),
        ("raises", "raised KeyError: 'no weights'"),
        ("absent", "has no 'absent'"),
    ],
)
def test_what_cannot_be_exported_is_bad_input(check, function, message):
    code, text = check(function)
    assert code == 2
    assert message in text
    assert "Traceback" not in text


@pytest.mark.slow
def test_a_decoder_of_ones_own_is_exported_from_one_step(check):
    code, text = check("decoder", "--decode=4", "--precision=fp16")
    assert code == 0, text
    assert "prompt 1 4 100.0%" in text


@pytest.mark.slow
def test_a_profile_makes_an_axis_dynamic():
    module, signal = nets()["sound"]()
    profile = {"signal": ShapeRange((1, 4, 16), (2, 4, 16), (4, 4, 16))}
    case = Case("net", module, [Sample("x", {"signal": signal})], profiles=[profile])
    assert str(exported(case).graph.graph.inputs[0].shape) == "[batch,4,16]"


@pytest.mark.slow
def test_a_language_model_of_transformers_decodes_on_two_ranks():
    import transformers

    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, initializer_range=0.2)
    prompt = Sample("prompt", {"input_ids": np.array([[3, 1, 4]])})
    case = Case("gpt2", transformers.GPT2LMHeadModel(config), [prompt], decode=3, shard="tensor")
    result = trtconform.run(case, "bf16", ranks=2)
    assert result.passed, str(result)
    assert len(result.decoding[0].steps) == 4


@pytest.mark.slow
def test_a_language_model_without_keys_and_values_is_refused():
    import transformers

    module = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1))
    with pytest.raises(InputError, match="does not run on tokens and a cache of keys and values"):
        trtconform.run(Case("mamba", module, [Sample("prompt", {"input_ids": np.array([[3, 1, 4]])})], decode=3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_the_example_of_the_manual(name):
    page = (Path(__file__).parents[1] / "docs" / "decoding.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(example.splitlines()) <= 10
    names = {}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", name), names)
    assert len(names["result"].decoding[0].steps) == 33
    assert names["result"].decoding[0].top1 > 0.8
