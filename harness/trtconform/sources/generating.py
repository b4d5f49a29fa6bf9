"""Making up inputs that are valid for what the graph does with them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trtconform import ops, seeded
from trtconform._util import tensors
from trtconform._util.toml import suggestion
from trtconform.errors import InputError
from trtconform.graph import saving, walk
from trtconform.graph.decoder import Decoder, Role
from trtconform.graph.footprint import inner_shapes
from trtconform.graph.signature import Shape, Signature
from trtconform.graph.uses import use_of
from trtconform.sources.spec import Recipe
from trtconform.sources.tokens import OF_DECODERS

ASK = "Give inputs with --inputs or, in a case file, with samples or [inputs.NAME]."
_STEPS = 1 << 24


class Generator:
    """Makes seeded inputs, by the user's recipes or by what the graph does with each."""

    def __init__(self, model: ir.Model, recipes: Mapping[str, Recipe]) -> None:
        self._model = model
        self._recipes = recipes
        self._ports = Signature.of(model).inputs
        for name in recipes.keys() - self._ports.keys():
            raise InputError(f"[inputs.{name}]: the model has no such input. {suggestion(name, self._ports)}")

    def inputs(self, shapes: Mapping[str, Shape], kind: str = "") -> dict[str, np.ndarray]:
        """`kind` is the sample's name in the sweep."""
        served = self._as_served(shapes, padded=kind == "padded") if kind in OF_DECODERS else {}
        served = {name: array for name, array in served.items() if name not in self._recipes}
        return {
            name: served[name] if name in served else self._make(name, shapes, self._recipe(name, shapes))
            for name in self._ports
        }

    def _as_served(self, shapes: Mapping[str, Shape], *, padded: bool) -> dict[str, np.ndarray]:
        """A decoder's masks and positions. Padding is at the start of the past or, without one, at the end."""
        try:
            decoder = Decoder(self._model, {})
        except InputError:  # its cache grows, but it takes no tokens
            return {}
        batch, new = shapes[decoder.tokens]
        past = max(shapes[name][axis] for name in decoder.cache if (axis := decoder.time_axis(name)) is not None)
        padding = np.arange(batch)[:, None] * (past or new) // batch if padded else np.zeros((batch, 1))
        kept = np.arange(past + new) >= padding
        others = {name: np.empty(shapes[name]) for name in decoder.named(Role.OTHER)}
        made = decoder.inputs(np.zeros(kept.shape), kept if past else kept[:, ::-1], range(past, past + new), others)
        drawn = (Role.TOKENS, Role.CACHE, Role.OTHER)
        return {name: made[name] for name, role in decoder.roles.items() if role not in drawn}

    def _recipe(self, name: str, shapes: Mapping[str, Shape]) -> Recipe:
        if self._recipes.get(name, Recipe()) != Recipe():
            return self._recipes[name]
        dtype = self._ports[name].dtype
        floating = tensors.is_float(dtype)
        use = use_of(next(value for value in self._model.graph.inputs if value.name == name), integer=not floating)
        if dtype.kind == "b" or "mask" in name.lower() or (not floating and "Not" in use.operators and not use.tables):
            return Recipe(mask=True)
        known = {walk.name_of(value): tensor.shape.numpy() for value, tensor in saving.weights(self._model)}
        if any(table not in known for table, _ in use.tables):
            known |= inner_shapes(self._model, shapes)
        limits = [known[table][axis] if table in known else 0 for table, axis in use.tables]
        if use.exacting or 0 in limits:
            place = use.exacting or f"a lookup in {use.tables[limits.index(0)][0]!r}"
            raise InputError(f"input {name!r} decides a size or an index in {place}, so it cannot be made up. {ASK}")
        if limits:
            return Recipe(between=(0, min(*limits, 2**24 if floating else np.iinfo(dtype).max + 1) - 1))
        if not floating:
            return Recipe(between=(0, 255) if dtype == np.uint8 else (1, 7))
        users = [ops.named(operator) for operator in use.operators]
        if any(user.needs_fraction for user in users):
            return Recipe(between=(0.05, 0.95))
        return Recipe(between=(0.25, 4.0)) if any(user.needs_positive for user in users) else Recipe()

    def _lengths(self, name: str, shapes: Mapping[str, Shape], axis: str) -> np.ndarray:
        """The first row is full, as in any padded batch, and the others are more than half full."""
        sizes: dict[str, int] = {}
        for value in walk.real_inputs(self._model.graph):
            shape = shapes[walk.name_of(value)]
            sizes |= {f"{value.name}:{position}": size for position, size in enumerate(shape)}
            sizes |= dict(zip(walk.axis_names(value), shape, strict=False))
        if axis not in sizes:
            raise InputError(f"[inputs.{name}]: the model has no axis {axis!r}. {suggestion(axis, sizes)}")
        padding = seeded.integers(f"input/{name}/{shapes[name]}", shapes[name], max(1, (sizes[axis] + 1) // 2))
        lengths = np.array(sizes[axis] - padding)
        lengths.flat[:1] = sizes[axis]
        return lengths

    def _make(self, name: str, shapes: Mapping[str, Shape], recipe: Recipe) -> np.ndarray:
        if recipe.length_of:
            return self._lengths(name, shapes, recipe.length_of)
        shape = shapes[name]
        dtype = self._ports[name].dtype
        seed = f"input/{name}/{shape}"
        dtype = np.dtype(np.float32) if tensors.is_float(dtype) and dtype.itemsize == 2 else dtype
        if recipe.mask:  # a row is ones and then padding, and never all padding
            length = shape[-1] if shape else 1
            kept = length - seeded.integers(seed, (*shape[:-1], 1), max(1, length // 2 + length % 2))
            return (np.arange(length) < kept).reshape(shape).astype(dtype)
        if recipe.value is not None:
            try:
                return np.array(np.broadcast_to(np.asarray(recipe.value), shape), None if dtype.kind in "iu" else dtype)
            except (ValueError, TypeError):
                raise InputError(f"[inputs.{name}]: value does not fill the shape {shape}. Correct it.") from None
        if not recipe.between:
            return seeded.normal(seed, shape).astype(dtype)
        low, high = recipe.between
        if tensors.is_float(dtype):
            return (low + seeded.integers(seed, shape, _STEPS) / _STEPS * (high - low)).astype(dtype)
        return int(low) + seeded.integers(seed, shape, min(2**63, int(high) - int(low) + 1))
