"""How much ``trtconform fix`` cures: ``python -m benchmarks.fix_score FOLDER [NAME...]``.

It tries each finding that has a graph for one rank or a node test, and then three deployed kinds of model, which it
exports into FOLDER with random weights. That takes transformers and diffusers. With no GPU, only failed builds show.
"""

import functools
import subprocess
import sys
import time
from pathlib import Path

from fixtures.patterns.findings import BY_NODE_TESTS, FINDINGS
from trtconform import Precision
from trtconform.backends import choice, sessions
from trtconform.model.result import BUILD_ONLY
from trtconform.runner.run import Runner
from trtconform.tools.fix.search import Search, build_and_run
from trtconform.tools.operators import running
from trtconform.tools.operators.node_tests import node_tests

SECONDS = 120
TIMEOUT = 30


def unet():
    import diffusers
    import torch

    class Denoiser(torch.nn.Module):
        def __init__(self):
            super().__init__()
            down = ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D")
            up = ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D")
            sizes = {"block_out_channels": (160, 320, 320), "layers_per_block": 1, "cross_attention_dim": 768}
            self.unet = diffusers.UNet2DConditionModel(down_block_types=down, up_block_types=up, **sizes)

        def forward(self, latent, text):
            return self.unet(latent, 500, text).sample

    return Denoiser(), (torch.randn(2, 4, 32, 32), torch.randn(2, 77, 768))


def segformer():
    import torch
    import transformers

    config = transformers.SegformerConfig(hidden_sizes=[64, 128, 320, 512])
    return transformers.SegformerForSemanticSegmentation(config), (torch.randn(2, 3, 512, 512),)


def encodec():
    import torch
    import transformers

    return transformers.EncodecModel(transformers.EncodecConfig()).decoder, (torch.randn(1, 128, 75),)


def faulty_cases(runner, names):
    """The name, case and precision of each finding. A node test gets as many constant inputs as TensorRT needs."""
    for finding in FINDINGS:
        if finding.name in (names or [finding.name]) and (case := finding.case(faulty=True)).ranks == 1:
            yield finding.name, case, finding.precision
    for name, (test_name, precision, *_) in BY_NODE_TESTS.items():
        if name in (names or [name]) and runner.backend == "tensorrt":
            if test := next((each for each in node_tests() if each.name == test_name), None):
                yield name, running.run(runner, test, Precision(precision), TIMEOUT)[0], Precision(precision)
            else:
                print(f"| {name} | NOT RUN: this onnx has no {test_name} |")


def fix_findings(names):
    backend = choice.resolve("auto")
    outcomes = []
    with Runner(backend) as runner, Runner(BUILD_ONLY) as builder:
        for name, case, precision in faulty_cases(runner, names):
            run = functools.partial(build_and_run, runner, builder, precision, TIMEOUT)
            search = Search(
                case.replace(layers=backend == "tensorrt"),
                precision,
                run,
                str(sessions.release()),
                time.monotonic() + SECONDS,
            )
            if not (first := search.first()).is_right:
                outcomes.append(found := search.cured(first))
                cure = "; ".join(found.changes) if found else "NO CURE"
                print(f"| {name} | {', '.join(search.findings)} | {cure} | {search.count} |", flush=True)
    print(f"{sum(map(bool, outcomes))} of the {len(outcomes)} findings that show here are cured")


def fix_model(make, folder):
    import torch

    path = folder / f"{make.__name__}.onnx"
    if not path.exists():
        torch.manual_seed(0)
        module, inputs = make()
        torch.onnx.export(module.eval(), inputs, path, opset_version=17, dynamo=False)
    start = time.monotonic()
    options = ["--precision", "fp16", "--out", folder / f"{make.__name__}-fixed.onnx", "--force"]
    code = subprocess.run([sys.executable, "-m", "trtconform", "fix", path, *options]).returncode
    print(f"{make.__name__}: exit code {code} after {time.monotonic() - start:.0f} s\n", flush=True)


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    print("| Finding | Named as | Cure | Attempts |")
    fix_findings(names)
    for make in (unet, segformer, encodec):
        if make.__name__ in (names or [make.__name__]):
            fix_model(make, Path(folder))
