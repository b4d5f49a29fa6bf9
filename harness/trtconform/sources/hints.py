"""Sharding by a hints file of Polygraphy's."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from trtconform.errors import InputError, ShardingError
from trtconform.graph import walk
from trtconform.graph.loading import load_graph
from trtconform.parallel.collectives import collectives
from trtconform.parallel.shard import run_sharder
from trtconform.sources.arrays import parse_json


class Hints:
    """The file's own rank count gives way to the one that is asked for."""

    def __init__(self, path: Path, model: ir.Model) -> None:
        self._path = path
        self._content = parse_json(path)
        try:
            self._content["dist_collectives"]["nb_rank"]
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
        if len(graphs) not in (1, ranks) or not all(collectives(load_graph(graph)) for graph in graphs):
            raise ShardingError(f"Polygraphy's sharder found nothing to shard by {self._path}. Correct the hints.")
        return graphs * (ranks // len(graphs))
