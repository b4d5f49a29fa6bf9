"""A plan of TensorRT 8.5 with its arithmetic in fp16, built with less timing than usual.

PYTHON benchmarks/few_tactics.py MODEL.onnx SIZE,SIZE,... PLAN

The model has one input. Of a layer's many kernels, the builder gets one for the usual format, drawn at random.
"""

import random
import sys
from pathlib import Path

import tensorrt as trt

MANY = 4
ARITHMETIC = [
    getattr(trt.LayerType, name) for name in ["CONVOLUTION", "DECONVOLUTION", "ACTIVATION", "POOLING", "SCALE"]
]
PREFERENCE = {(trt.float16, trt.TensorFormat.HWC8): 2, (trt.float16, trt.TensorFormat.LINEAR): 1}


class Few(trt.IAlgorithmSelector):
    def select_algorithms(self, context, choices):
        by_formats = {}
        for index, choice in enumerate(choices):
            ports = map(choice.get_algorithm_io_info, range(context.num_inputs + context.num_outputs))
            by_formats.setdefault(tuple((port.dtype, port.tensor_format) for port in ports), []).append(index)
        if max(map(len, by_formats.values())) > MANY:
            usual = max(by_formats, key=lambda ports: sum(PREFERENCE.get(port, 0) for port in ports))
            by_formats = {usual: by_formats[usual]}
        return sorted(map(random.Random(context.name).choice, by_formats.values()))

    def report_algorithms(self, contexts, choices):
        pass


if __name__ == "__main__":
    model, sizes, plan = sys.argv[1:]
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(model):
        sys.exit(str(parser.get_error(0)))
    config = builder.create_builder_config()
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_tactic_sources(0)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in network:
        if layer.type in ARITHMETIC and layer.get_output(0).dtype == trt.float32:
            layer.precision = trt.float16
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.algorithm_selector = selector = Few()
    profile = builder.create_optimization_profile()
    profile.set_shape(network.get_input(0).name, *[list(map(int, sizes.split(",")))] * 3)
    config.add_optimization_profile(profile)
    Path(plan).write_bytes(builder.build_serialized_network(network, config))
