"""``trtconform check`` on two published models: ``python -m benchmarks.real_models FOLDER [CHECK OPTIONS]``.

Models that are not in FOLDER yet are fetched from huggingface.co, which takes huggingface_hub and safetensors.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional


class ResNet18(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights

    def convolve(self, x, conv, norm, stride=1):
        kernel = self.weights[f"{conv}.weight"]
        statistics = (self.weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(
            functional.conv2d(x, kernel, None, stride, int(kernel.shape[-1]) // 2), *statistics
        )

    def forward(self, x):
        x = functional.max_pool2d(self.convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
            stride = 2 if f"{block}.downsample.0.weight" in self.weights else 1
            inner = self.convolve(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
            shortcut = self.convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
            x = (self.convolve(inner, f"{block}.conv2", f"{block}.bn2") + shortcut).relu()
        pooled = functional.adaptive_avg_pool2d(x, 1).flatten(1)
        return functional.linear(pooled, self.weights["fc.weight"], self.weights["fc.bias"])


def fetch_encoder(path):
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def fetch_classifier(path):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))).eval()
    axes = {"image": {0: "batch", 2: "height", 3: "width"}, "logits": {0: "batch"}}
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, dynamic_axes=axes, dynamo=False, **names)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    codes = []
    folder.mkdir(exist_ok=True)
    for name, fetch in (("all-MiniLM-L6-v2", fetch_encoder), ("resnet18", fetch_classifier)):
        if not (path := folder / f"{name}.onnx").exists():
            fetch(path)
        start = time.monotonic()
        codes.append(subprocess.call([sys.executable, "-m", "trtconform", "check", path, *sys.argv[2:]]))
        print(f"exit code {codes[-1]} after {time.monotonic() - start:.0f} s\n", flush=True)
    sys.exit(max(codes))
