"""Llamas of real size with random weights: ``python -m benchmarks.llamas FOLDER NAME``.

The graph is transformers' own, by torch's exporter. Its weights are never in memory: they are drawn into their file.
"""

import sys
from pathlib import Path

import onnx
import onnx_ir as ir
import torch

LLAMAS = {  # hidden size, MLP size, layers, key and value heads, vocabulary, type
    "llama-0.1b": (1024, 2816, 4, 4, 32_000, torch.float32),
    "llama-1.1b": (2048, 5632, 22, 4, 32_000, torch.float32),
    "llama-7b": (4096, 11_008, 32, 32, 32_000, torch.bfloat16),
}


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids=input_ids, use_cache=False).logits


def export(name, path):
    """Write the graph, whose weights are in a file that `fill` makes."""
    import onnxscript.optimizer
    import transformers

    hidden, inner, layers, shared_heads, vocabulary, dtype = LLAMAS[name]
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=shared_heads,
        vocab_size=vocabulary,
    )
    with torch.device("meta"):
        llama = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    llama.to_empty(device="cpu")
    llama.model.rotary_emb = type(llama.model.rotary_emb)(config)
    model = torch.onnx.export(
        Logits(llama).eval(),
        (torch.zeros(2, 16, dtype=torch.int64),),
        output_names=["logits"],
        dynamic_shapes=({0: "batch", 1: "length"},),
        opset_version=20,
        optimize=False,
        verbose=False,
    ).model
    offset = 0
    for value in [value for value in model.graph.initializers.values() if value.name.endswith("weight")]:
        for transpose in [node for node in value.consumers() if node.op_type == "Transpose"]:
            value.shape = ir.Shape(value.shape.numpy()[::-1])
            transpose.outputs[0].replace_all_uses_with(value)
            model.graph.remove(transpose, safe=True)
        size = torch.Size(value.shape.numpy()).numel() * dtype.itemsize
        value.const_value = ir.ExternalTensor(
            f"{path.name}.data", offset, size, value.dtype, shape=value.shape, name=value.name
        )
        offset += size
    onnxscript.optimizer.optimize(model, input_size_limit=512)
    for node in model.graph:
        node.metadata_props.clear()
    ir.save(model, path)


def fill(path):
    """Weights with which every layer counts, as after training."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)
    with path.with_name(f"{path.name}.data").open("wb") as file:
        for tensor in onnx.load(path, load_external_data=False).graph.initializer:
            if place := {entry.key: entry.value for entry in tensor.external_data}:
                values = torch.randn(tuple(tensor.dims), generator=generator, device=device)
                if values.ndim == 1:
                    values = 1 + values / 10
                elif "embed" not in tensor.name:
                    values *= len(values) ** -0.5
                values = values.to(torch.bfloat16 if tensor.data_type == onnx.TensorProto.BFLOAT16 else torch.float32)
                file.seek(int(place["offset"]))
                file.write(values.view(torch.uint8).cpu().numpy())


def make(folder, name):
    """The model's path. What is in `folder` already is kept."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        export(name, path)
    if not path.with_name(f"{path.name}.data").exists():
        fill(path)
    return path


if __name__ == "__main__":
    make(Path(sys.argv[1]), sys.argv[2])
