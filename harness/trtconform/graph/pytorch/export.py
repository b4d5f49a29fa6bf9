"""Exporting a module with ``torch.onnx``."""

import ast
import contextlib
import copy
import inspect
import io
import logging
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from trtconform._util import progress, tensors
from trtconform._util.cache import Cache
from trtconform.errors import InputError, SetupError
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.graph.pytorch import calling
from trtconform.graph.signature import Profile

DynamicAxes = dict[str, dict[int, Any]]
"""By input and axis, its name or a ``torch.export.Dim``."""
_OPSET = 20
_SCOPES = "pkg.torch.onnx.name_scopes"


class Export:
    """A module with its graph, which is in a file for as long as this object lives.

    Args:
        module: It is exported in fp32 and in evaluation mode, and is not changed.
        samples: Inputs by the names of its arguments. Axes along which they differ are dynamic.
        profiles: Axes that have a range in these are dynamic too.
        decoding: Whether to export a language model of transformers with its cache, and any other with the axes
            dynamic that decoding needs.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        samples: Sequence[tensors.Tensors],
        profiles: Sequence[Profile],
        *,
        decoding: bool,
    ) -> None:
        if not samples:
            raise InputError("a module is exported by running it, and the case has no samples. Give it some.")
        if decoding and calling.CausalLM.cache_argument(module):
            example, axes = _of_causal_lm(module)
            self.flat: calling.Flat = calling.CausalLM(module, list(example))
        else:
            axes = _varying(samples, profiles)
            example = {name: _at_least_two(array, axes[name]) for name, array in samples[0].items()}
            self.flat = calling.Flat(module, list(example))
        results = calling.run(self.flat, example, torch.float32)
        if decoding and not any(axes.values()):
            axes = {name: _of_decoder(name, array, results) for name, array in example.items()}
        if not results:
            raise InputError("the module returns no tensor. Have it return one, or a tuple or dict of them.")
        outputs = [f"{name}_out" if name in example else name for name in results]
        progress.report(f"exporting {type(module).__name__}")
        program = _export(self.flat, example, outputs, axes)
        _name_by_module(program.model)
        files = contextlib.ExitStack()
        weakref.finalize(self, files.close)
        self.path = files.enter_context(Cache().scratch()) / "model.onnx"
        program.save(self.path, external_data=True)
        self.graph = load_graph(self.path)


def _of_causal_lm(module: torch.nn.Module) -> tuple[dict[str, np.ndarray], DynamicAxes]:
    """A step of three tokens on a past of five."""
    example = {"input_ids": np.ones((2, 3), np.int64), "attention_mask": np.ones((2, 8), np.int64)}
    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
    if "position_ids" in inspect.signature(module.forward).parameters:
        example["position_ids"] = np.tile(np.arange(5, 8), (2, 1))
        axes["position_ids"] = axes["input_ids"]
    try:
        prefill = calling.run(calling.CausalLM(module, ()), {"input_ids": np.ones((2, 5), np.int64)}, torch.float32)
    except InputError as error:
        raise InputError(
            f"{type(module).__name__} does not run on tokens and a cache of keys and values alone "
            f"({error.__cause__!r:.200}). Wrap it in a module that takes and returns its state as tensors."
        ) from error
    past = {name.replace("present", calling.PAST): array for name, array in prefill.items() if name != "logits"}
    return example | past, axes | {name: {0: "batch", 2: "past"} for name in past}


def _of_decoder(name: str, example: np.ndarray, outputs: tensors.Tensors) -> dict[int, Any]:
    """Any axis of tokens, positions and masks may be dynamic; of a cache, the batch and the one that grows."""
    axes = set(range(example.ndim))
    if tensors.is_float(example.dtype) and "mask" not in name:
        alike = [output.shape for output in outputs.values() if output.ndim == example.ndim]
        differing = [np.flatnonzero(np.subtract(shape, example.shape)) for shape in alike]
        axes &= {0, *(int(found[0]) for found in differing if len(found) == 1)}
    return dict.fromkeys(axes, torch.export.Dim.AUTO)


def _varying(samples: Sequence[tensors.Tensors], profiles: Sequence[Profile]) -> DynamicAxes:
    """Axes that vary alike get one name."""
    ranks = [{name: array.ndim for name, array in sample.items()} for sample in samples]
    if any(own != ranks[0] for own in ranks):
        raise InputError(
            "the samples of a module differ in their inputs, or in how many axes one has. Make them alike."
        )
    for name, span in (entry for profile in profiles for entry in profile.items()):
        if ranks[0].get(name) != len(span.min):
            inputs = {name: list(array.shape) for name, array in samples[0].items()}
            raise InputError(f"there is a range for {name!r}, but the module's inputs are {inputs}. Give one's shapes.")
    names: dict[tuple[int, ...], str] = {}
    axes: DynamicAxes = {}
    for name in samples[0]:
        shapes = [sample[name].shape for sample in samples]
        shapes += [shape for profile in profiles if name in profile for shape in vars(profile[name]).values()]
        axes[name] = {}
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) > 1:
                is_batch = axis == 0 and len(shapes[0]) > 1 and "batch" not in names.values()
                axes[name][axis] = names.setdefault(sizes, "batch" if is_batch else f"{name}_{axis}")
    return axes


def _at_least_two(array: np.ndarray, axes: Mapping[int, str]) -> np.ndarray:
    """torch takes an axis of length 0 or 1 for fixed."""
    shape = [max(size, 2) if axis in axes else size for axis, size in enumerate(array.shape)]
    return np.broadcast_to(array, shape) if array.size else np.zeros(shape, array.dtype)


def _export(
    flat: calling.Flat, example: tensors.Tensors, outputs: list[str], axes: DynamicAxes
) -> torch.onnx.ONNXProgram:
    state = (*flat.parameters(), *flat.buffers())
    if any(not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32) for tensor in state):
        flat = copy.deepcopy(flat).to("cpu", torch.float32)
    try:
        with calling.evaluating(flat), _quiet():
            program = torch.onnx.export(
                flat,
                tuple(map(calling.to_torch, example.values())),
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=(tuple(axes[name] or None for name in example),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except ModuleNotFoundError as error:
        raise SetupError(f"exporting a module needs {error.name}. Install trtconform[torch].") from None
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        raise InputError(
            f"torch.onnx cannot export {type(flat.module).__name__}: {type(cause).__name__}: {first_line:.500}"
            f"{_place(cause)}. Change the module so that torch.export takes it."
        ) from error
    assert program is not None
    return program


def _place(error: BaseException) -> str:
    """The last ``forward`` outside torch that the error came through."""
    frames = inspect.getinnerframes(error.__traceback__) if error.__traceback__ else []
    own = [frame for frame in frames if frame.function == "forward"]
    own = [frame for frame in own if not frame.frame.f_globals["__name__"].startswith(("torch.", "trtconform."))]
    return f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of what does not concern this graph, and prints a whole program when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _name_by_module(model: ir.Model) -> None:
    """As in ``model.layers.0.mlp/linear_5``. Stack traces, with this machine's paths, are dropped."""
    for node in walk.all_nodes(model.graph):
        scopes = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))
        paths = [scope.removeprefix("module.") for scope in scopes[:-1] if scope.startswith("module.")]
        node.name = "/".join([*paths[-1:], (node.name or node.op_type).removeprefix("node_")])
        node.metadata_props.clear()
        node.metadata_props[_SCOPES] = repr(["", *paths, *scopes[-1:]])
