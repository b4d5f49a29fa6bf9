"""Sharding by a hints file of Polygraphy's."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from trtconform.data.arrays import parse_json
from trtconform.errors import InputError, ShardingError
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.parallel.shard import count_collectives, other_collectives, run_sharder
from trtconform.parallel.transformer.context import attentions_along


class Hints:
    """The file's own rank count gives way to the one that is asked for."""

    def __init__(self, path: Path, model: ir.Model) -> None:
        self._path = path
        self._content = parse_json(path)
        try:
            self.ranks = max(2, int(self._content["dist_collectives"]["nb_rank"]))
            """How many to run on, unless the user says."""
            self._axes = {each["name"]: int(each["seq_len_idx"]) for each in self._content["inputs"]}
            self.outputs = {each["name"]: int(each["seq_len_idx"]) for each in self._content["outputs"]}
            named = [*self._axes, *self.outputs]
            named += [each["q"] for each in self._content["attention_layers"]]
            json.dumps(self._content)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a whole hints file ({error!r}). Write it with Polygraphy.") from None
        if unknown := set(named) - walk.defined(model.graph).keys():
            raise InputError(f"{path} names {min(unknown)!r}, and the model has no such tensor. Correct it.")
        self._inputs = {value.name for value in walk.real_inputs(model.graph)}

    @property
    def split_axes(self) -> Mapping[str, int]:
        return {name: axis for name, axis in self._axes.items() if name in self._inputs}

    def shard(self, model: onnx.ModelProto, ranks: int) -> Sequence[onnx.ModelProto]:
        content = self._content | {"dist_collectives": self._content["dist_collectives"] | {"nb_rank": ranks}}
        graphs = run_sharder(model, json.dumps(content))
        found = count_collectives(graphs[0])
        if content.get("parallelism") == "CP":
            self._require_gathers(load_graph(model), found)
        if len(graphs) not in (1, ranks) or not found:
            raise ShardingError(
                f"Polygraphy's sharder found nothing to shard by {self._path}, and inserted no collective. "
                "Correct the hints, or use --shard tensor or --shard context, which need none."
            )
        return graphs * (ranks // len(graphs))

    def _require_gathers(self, model: ir.Model, found: Counter[str]) -> None:
        """A layer that the hints name may go without a gather only if they say so."""
        layers = self._content["attention_layers"]
        unfused = [layer for layer in layers if not layer.get("replace")]
        unnamed = max(0, attentions_along(model, self._axes) - len(layers))
        keys_and_values = 2 * (unnamed + sum(bool(layer["gather_kv"]) for layer in unfused))
        queries = sum(bool(layer["gather_q"]) for layer in unfused)
        outputs = 0 if any(layer["gather_q"] for layer in layers) else len(self.outputs)
        expected = {"reduce_scatter": len(self._axes), "all_gather": keys_and_values + queries + outputs}
        if found["all_gather"] < expected["all_gather"]:
            cause = f"{self._path} names an attention layer that it did not find"
            if unnamed:
                cause = f"{self._path} names {len(layers)} of the model's {len(layers) + unnamed} attention layers"
            raise other_collectives(
                found,
                expected,
                f"The gathers of keys and values are missing: {cause}. It only finds MatMul, Softmax, MatMul with "
                "nothing between them, by the first input of the first. Use --shard context, which needs no hints.",
            )
