"""Asking TensorRT's parser which operators it does not take."""

import onnx_ir as ir

from trtconform.backends.tensorrt import compat
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.log import LOG
from trtconform.graph import saving


def refused_operators(model: ir.Model) -> set[str]:
    """The operators at which parsing the graph fails. The parser may stop at the first."""
    builder = trt.Builder(LOG)
    network = compat.create_network(builder)
    parser = trt.OnnxParser(network, LOG)
    with saving.serialized(model) as source:
        parsed = parser.parse(source) if isinstance(source, bytes) else parser.parse_from_file(source)
    return set() if parsed else {parser.get_error(index).node_operator() for index in range(parser.num_errors)}
