"""Splitting a graph over ranks with Polygraphy's sharder, and checking that it did."""

import hashlib
import importlib.metadata
import io
import json
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import onnx
import onnx_ir as ir

from trtconform._util.cache import Cache
from trtconform.errors import InputError, ShardingError
from trtconform.graph import editing, saving, walk
from trtconform.graph.loading import load_graph
from trtconform.graph.types import element_types
from trtconform.parallel.collectives import collectives

_SHARDER_SECONDS = 600
_SLOWEST_BYTES_PER_SECOND = 10 << 20
_MOST_CACHED_BYTES = 256 << 20


class Sharding(Protocol):
    """A way to split a graph over ranks."""

    def shard(self, model: onnx.ModelProto, ranks: int) -> Sequence[onnx.ModelProto]:
        """One graph for each rank, with the inputs and outputs of `model`."""

    @property
    def split_axes(self) -> Mapping[str, int]:
        """By input, the axis whose length must be a multiple of the rank count."""


@dataclass(frozen=True, kw_only=True)
class ContextParallel:
    """A sharding in which each rank takes a part of the sequence, and gathers all keys and values for its attention.

    Args:
        inputs: The inputs to scatter, each with its sequence axis.
        outputs: The outputs to gather, each with its sequence axis.
        queries: For each attention, the first input of its Q·K product.
        key_axis: The sequence axis of the second input of that product.
        value_axis: The sequence axis of the values.
        kv_dims: How many axes keys and values have.

    Example:
        >>> ContextParallel(inputs={"x": 0}, outputs={"y": 0}, queries=["q"], key_axis=3, value_axis=2)
    """

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    queries: Sequence[str]
    key_axis: int
    value_axis: int
    kv_dims: int = 4

    @property
    def split_axes(self) -> Mapping[str, int]:
        return self.inputs

    def shard(self, model: onnx.ModelProto, ranks: int) -> Sequence[onnx.ModelProto]:
        from polygraphy.tools import multi_device as md

        known = walk.defined(load_graph(model).graph)
        if unknown := [name for name in (*self.inputs, *self.outputs, *self.queries) if name not in known]:
            raise InputError(f"the graph has no tensor named {unknown[0]!r}. Correct the name in ContextParallel.")
        dims = {
            value.name: len(value.type.tensor_type.shape.dim) for value in (*model.graph.input, *model.graph.output)
        }
        hints = md.ShardHints(
            "CP",
            [md.AttentionLayerHint(name, gather_kv=True, gather_q=False) for name in self.queries],
            # Every rank is given the whole input, so the maximum over ranks is the input itself.
            md.DistCollective(nb_rank=ranks, reduce_scatter_reduce_op="max"),
            [md.ShardTensor(name, axis, dims.get(name)) for name, axis in self.inputs.items()],
            [md.ShardTensor(name, axis, dims.get(name)) for name, axis in self.outputs.items()],
            self.key_axis,
            self.value_axis,
            self.kv_dims,
        )
        (sharded,) = run_sharder(model, hints)
        require_collectives(
            sharded,
            {"reduce_scatter": len(self.inputs), "all_gather": 2 * len(self.queries) + len(self.outputs)},
            "It only finds attention written as MatMul, Softmax, MatMul with nothing between them: apply the scale to "
            "Q and K before their product, and name the product's first input in `queries`.",
        )
        return [sharded] * ranks


@dataclass(frozen=True)
class TensorParallel:
    """A sharding in which each rank takes a slice of every SwiGLU MLP's weights, and the ranks add their results.

    Args:
        mlps: How many such MLPs the graph has.

    Example:
        >>> trtconform.run(Case("mlp", "mlp.onnx", samples, sharding=TensorParallel()), ranks=2)
    """

    mlps: int = 1

    @property
    def split_axes(self) -> Mapping[str, int]:
        return {}

    def shard(self, model: onnx.ModelProto, ranks: int) -> Sequence[onnx.ModelProto]:
        from polygraphy.tools import multi_device as md

        graphs = run_sharder(model, md.ShardHints("TP", [], md.DistCollective(nb_rank=ranks), [], [], 0, 0, None))
        if len(graphs) != ranks:
            raise ShardingError(f"Polygraphy's sharder wrote {len(graphs)} graphs for {ranks} ranks.")
        for graph in graphs:
            remedy = "It only finds an MLP written as down(gate(x) * Sigmoid(gate(x)) * up(x)), in MatMul and Mul."
            require_collectives(graph, {"all_reduce": self.mlps}, remedy)
        return graphs


def run_sharder(model: onnx.ModelProto, hints: Any) -> list[onnx.ModelProto]:
    """The graphs that Polygraphy writes, in rank order, with the names of their outputs restored."""
    from polygraphy.json import Encoder

    # Polygraphy's `to_json` writes the same, after it has imported torch.
    hints = hints if isinstance(hints, str) else json.dumps(hints, cls=Encoder)
    whole = load_graph(model)
    if saving.is_large(whole) or model.ByteSize() > _MOST_CACHED_BYTES:
        with Cache().scratch() as folder:
            return [_with_interface(load_graph(path), model) for path in _shard_in(folder, whole, hints)]
    versions = [importlib.metadata.version(name) for name in ("polygraphy", "onnx-graphsurgeon", "onnx")]
    digest = hashlib.sha256(ir.to_proto(whole).SerializeToString()).hexdigest()
    key = {"sharded": digest, "hints": hints, "versions": versions}
    with zipfile.ZipFile(io.BytesIO(Cache().fetch(key, lambda: _zipped(whole, hints)).data)) as archive:
        graphs = [load_graph(onnx.ModelProto.FromString(archive.read(name))) for name in archive.namelist()]
    return [_with_interface(graph, model) for graph in graphs]


def _zipped(whole: ir.Model, hints: str) -> memoryview:
    with Cache().scratch() as folder, zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in _shard_in(folder, whole, hints):
            archive.writestr(path.name, onnx.load(path).SerializeToString())
    return buffer.getbuffer()


def _shard_in(folder: Path, whole: ir.Model, hints: str) -> list[Path]:
    """Run Polygraphy's command, and return the graphs that it wrote."""
    saving.save(whole, folder / "whole.onnx")
    (folder / "hints.json").write_text(hints, encoding="utf-8")
    # The sharder needs no torch, and would spend most of its time importing one that is installed.
    start = "import sys; sys.modules['torch'] = None; from polygraphy.tools import main; sys.exit(main())"
    arguments = ["multi-device", "shard", "whole.onnx", "-s", "hints.json", "-o", "sharded.onnx"]
    if saving.is_large(whole):
        arguments += ["--save-external-data", "sharded.onnx.data"]
    seconds = _SHARDER_SECONDS + sum(path.stat().st_size for path in folder.iterdir()) // _SLOWEST_BYTES_PER_SECOND
    try:
        done = subprocess.run(
            [sys.executable, "-c", start, *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise ShardingError(f"Polygraphy's sharder did not finish in {seconds} s.") from None
    paths = sorted(folder.glob("sharded*.onnx"), key=lambda path: (len(path.name), path.name))
    if done.returncode or not paths:
        raise ShardingError(_why_it_failed(whole, json.loads(hints).get("parallelism"), done.stdout + done.stderr))
    return paths


def _why_it_failed(whole: ir.Model, parallelism: str | None, output: str) -> str:
    dequantizers = [node for node in whole.graph if node.op_type == "DequantizeLinear"]
    types = element_types(whole) if dequantizers else {}
    quantized = {types.get(walk.reads(node)[0], ir.DataType.UNDEFINED) for node in dequantizers}
    if parallelism == "TP" and quantized and ir.DataType.FLOAT4E2M1 not in quantized:
        names = " and ".join(sorted(dtype.name.lower() for dtype in quantized))
        return (
            f"the model is quantized to {names}, and of quantized weights Polygraphy's sharder can split only NVFP4. "
            "Use --shard tensor, which splits them with their scales."
        )
    lines = output.strip().splitlines() or ["it wrote no graph"]
    cause = next((line for line in lines if line.startswith("[!]")), lines[-1]).removeprefix("[!] ")
    strategy = "tensor" if parallelism == "TP" else "context"
    return f"Polygraphy's sharder failed ({cause:.300}). Correct the hints, or use --shard {strategy}."


def count_collectives(model: onnx.ModelProto) -> Counter[str]:
    """How many collectives a graph has of each operation."""
    return Counter(collective.operation for collective in collectives(load_graph(model)))


def other_collectives(found: Mapping[str, int], expected: Mapping[str, int], remedy: str) -> ShardingError:
    """The sharder exits with 0 when it has not found its pattern, and leaves a graph that computes something else."""

    def listed(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()) if count) or "no collective"

    return ShardingError(f"Polygraphy's sharder inserted {listed(found)}; expected {listed(expected)}. {remedy}")


def require_collectives(model: onnx.ModelProto, expected: Mapping[str, int], remedy: str) -> None:
    """Refuse a graph that has any others."""
    if (found := count_collectives(model)) != Counter(expected):
        raise other_collectives(found, expected, remedy)


def _with_interface(sharded: ir.Model, whole: onnx.ModelProto) -> onnx.ModelProto:
    """The sharder renames gathered outputs, drops their shapes, and keeps inner shapes that are no longer true."""
    editing.forget_inner_shapes(sharded.graph)
    tensors = walk.defined(sharded.graph)
    for value, declared in zip(sharded.graph.outputs, whole.graph.output, strict=True):
        if declared.name in tensors:
            tensors[declared.name].name = value.name
        value.name = declared.name
        value.type = ir.serde.deserialize_type_proto_for_type(declared.type)
        value.shape = ir.serde.deserialize_type_proto_for_shape(declared.type)
    sharded.ir_version = whole.ir_version
    return saving.to_proto(sharded)
