"""Calling a module as its graph is called: with named tensors in and out, in a type of the caller's choice."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from trtconform._util import tensors
from trtconform.errors import InputError

Named = dict[str, torch.Tensor]
PAST = "past_key_values"
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class Flat(torch.nn.Module):  # type: ignore[misc]
    """A module that takes its inputs in order, and returns a tuple of tensors."""

    def __init__(self, module: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.module = module
        self.names = list(names)
        self.training = False

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.call(dict(zip(self.names, inputs, strict=True))).values())

    def call(self, inputs: Named) -> Named:
        """Outputs are named by their keys, or ``output``, ``output_0`` and so on."""
        result = self.module(**inputs)
        return dict(_leaves(result, "" if isinstance(result, Mapping) or hasattr(result, "_fields") else "output"))


class CausalLM(Flat):
    """A language model of transformers, with its cache as tensors under Optimum's names."""

    @staticmethod
    def cache_argument(module: torch.nn.Module) -> str | None:
        """Its name differs between releases of transformers. None for any other kind of module."""
        arguments = inspect.signature(module.forward).parameters if hasattr(module, "generate") else ()
        return next((name for name in (PAST, "cache") if name in arguments), None)

    def call(self, inputs: Named) -> Named:
        from transformers import DynamicCache

        past = [tensor for name, tensor in inputs.items() if name.startswith(PAST)]
        others = {name: tensor for name, tensor in inputs.items() if not name.startswith(PAST)}
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        result = self.module(**others, **{str(self.cache_argument(self.module)): cache}, use_cache=True)
        outputs = {"logits": result.logits}
        layers: list[Any] = cache.layers
        for number, entries in enumerate(layers):
            outputs[f"present.{number}.key"] = entries.keys
            outputs[f"present.{number}.value"] = entries.values
        return outputs


def _leaves(result: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name, result
    elif isinstance(result, Mapping | tuple | list):
        keys = result if isinstance(result, Mapping) else getattr(result, "_fields", range(len(result)))
        for key, item in zip(keys, result.values() if isinstance(result, Mapping) else result, strict=True):
            yield from _leaves(item, f"{name}_{key}" if name else str(key))


def run(flat: Flat, inputs: tensors.Tensors, dtype: torch.dtype) -> dict[str, np.ndarray]:
    """The outputs in evaluation mode, on the CPU, with all floating-point work in `dtype`."""
    try:
        with evaluating(flat), torch.no_grad(), _InType(dtype):
            outputs = flat.call({name: to_torch(array) for name, array in inputs.items()})
    except Exception as error:  # the user's code
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        cause = f"{type(error).__name__}: {str(error).rstrip('.'):.400}"
        raise InputError(
            f"the module cannot run the inputs {shapes:.200}: {cause}. Name each "
            "input after an argument of its forward, and give shapes that it takes."
        ) from error
    return {name: tensors.to_host(tensor) for name, tensor in outputs.items()}


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A copy. Floats become float32, as the graph's inputs are."""
    return torch.tensor(np.array(array, np.float32 if tensors.is_float(array.dtype) else tensors.dtype_of(array)))


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Without dropout and the like. The user's module is left as it was."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


class _InType(TorchFunctionMode):  # type: ignore[misc]
    """Converts each operand as it is used, so the weights are not held twice. A module's own casts are undone."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(self._converted, (args, kwargs or {}))
        result = args[0].to(self._dtype) if function in _CASTS else function(*args, **kwargs)
        return self._converted(result) if isinstance(result, torch.Tensor) else result

    def _converted(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to("cpu", self._dtype if item.is_floating_point() else item.dtype)
        return self._dtype if isinstance(item, torch.dtype) and item.is_floating_point else item
