"""Making a graph return tensors from inside it."""

from collections.abc import Iterable

import onnx

from trtconform.graph import walk
from trtconform.graph.types import Types


def exposed(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    returned = {value.name for value in model.graph.output}
    extra = [name for name in dict.fromkeys(names) if name not in returned]
    if not extra:
        return model
    types, copy = Types.infer(model).of, walk.copy_of(model)
    copy.graph.output.extend(onnx.helper.make_tensor_value_info(name, types[name], None) for name in extra)
    return copy
