"""A trained transformer and a trained CNN through another Python's TensorRT, right and with a planted fault.

python -m benchmarks.full_tensorrt FOLDER                   makes the models; needs transformers and scikit-image
python -m benchmarks.full_tensorrt FOLDER PYTHON [NAME...]  on a GPU; a NAME is such as bert-fp16

Each runs by ``--tensorrt-python`` and as a job. The fault is in a plan that was built from other weights.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from benchmarks.real_models import ResNet18
from trtconform import Case, Precision, Sample
from trtconform.backends import sessions
from trtconform.backends.choice import open_builder
from trtconform.runner.builders import plan_for

GAINS = {f"{model}-{precision}": 1.05 for model in ("bert", "resnet") for precision in ("fp32", "fp16", "int8")}
"""By run, the factor on one layer's weights."""
GAINS["resnet-int8"] = 1.25
SENTENCES = [
    "The engine runs on a small device beside the camera, and must never miss a frame.",
    "Short one.",
    "A third sentence, about nothing in particular.",
    "Kernels are timed while the plan is built.",
]


class Stem(ResNet18):
    """ResNet-18 up to its first stage. TensorRT 8.5 takes minutes to build more."""

    def forward(self, x):
        x = functional.max_pool2d(self.convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in ("layer1.0", "layer1.1"):
            inner = self.convolve(x, f"{block}.conv1", f"{block}.bn1").relu()
            x = (self.convolve(inner, f"{block}.conv2", f"{block}.bn2") + x).relu()
        return x


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def resnet():
    """The module, its inputs, and the weight that gets the fault."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from skimage import data, transform

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    photos = [transform.resize(load(), (64, 64)) for load in (data.astronaut, data.chelsea, data.coffee, data.rocket)]
    x = (np.stack(photos) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return Stem(weights), {"x": x.transpose(0, 3, 1, 2).astype(np.float32)}, weights["layer1.1.bn2.weight"]


def bert():
    import transformers

    name = "google/bert_uncased_L-2_H-128_A-2"
    model = transformers.BertModel.from_pretrained(name, attn_implementation="eager")
    tokenizer = transformers.BertTokenizer.from_pretrained(name)
    tokens = tokenizer(SENTENCES, padding="max_length", max_length=24, return_tensors="np")
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    return Encoder(model), inputs, model.encoder.layer[1].output.dense.weight.data


def make(folder):
    folder.mkdir(exist_ok=True)
    for model in (bert, resnet):
        module, inputs, weight = model()
        np.savez(folder / f"{model.__name__}.npz", **inputs)
        original = weight.clone()
        for gain in {1, *GAINS.values()}:
            weight.copy_(original * gain)
            arguments = tuple(map(torch.tensor, inputs.values()))
            names = {"input_names": list(inputs), "output_names": ["y"]}
            path = folder / f"{model.__name__}-{gain}.onnx"
            torch.onnx.export(module.eval(), arguments, path, opset_version=16, dynamo=False, **names)


def trtconform(*arguments):
    return subprocess.call([sys.executable, "-m", "trtconform", *map(str, arguments)])


def both_ways(name, options):
    """The exit codes of `check` by ``--tensorrt-python``, and of a job."""
    direct = trtconform("check", *options, "--report-dir", f"{name}-reports")
    trtconform("pack", *options, "--out", name, "--force")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.call([sessions.other_python(), f"{name}/run.py"], env=environment)
    return direct, trtconform("check", name, "--report-dir", f"{name}-job-reports")


def faulty_plan(name):
    """The options that give a plan of the faulty model."""
    model, precision = name.split("-")
    case = Case(name, f"{model}-{GAINS[name]}.onnx", [Sample("given", dict(np.load(f"{model}.npz")))])
    plan = plan_for(open_builder(), case, Precision(precision)).plan
    Path(f"{name}.plan").write_bytes(plan.data)
    if not plan.calibration_cache:
        return ["--engine", f"{name}.plan"]
    Path(f"{name}.cache").write_text(plan.calibration_cache)
    return ["--engine", f"{name}.plan", "--calibration-cache", f"{name}.cache"]


def run(name):
    model, precision = name.split("-")
    options = [f"{model}-1.onnx", "--inputs", f"{model}.npz", "--precision", precision]
    right = both_ways(name, options)
    faulty = both_ways(f"{name}-faulty", [*options, *faulty_plan(name)])
    print(f"{name}: exit codes {right} when right, and {faulty} with a gain of {GAINS[name]}", flush=True)
    return (right, faulty) == ((0, 0), (1, 1))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        make(Path(sys.argv[1]))
    else:
        sessions.use_python(sys.argv[2])
        os.chdir(sys.argv[1])
        as_expected = [run(name) for name in sys.argv[3:] or GAINS]
        sys.exit(not all(as_expected))
