"""``--keep-fp32 auto`` beside ModelOpt's AutoCast, which has to be installed: nodes in fp32, and the error in fp16.

    python -m benchmarks.autocast MODEL.onnx...

Each model's inputs are in MODEL.npz. Both graphs run on the cpu backend, and are held against the float64 oracle.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtconform import Case, Precision, Sample, retype
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.similarity import relative_error
from trtconform.graph.loading import load_graph
from trtconform.graph.types import FLOAT, element_types
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.precision import in_precision


def by_trtconform(path: Path) -> ir.Model:
    case = Case(path.stem, path, [Sample("given", dict(np.load(path.with_suffix(".npz"))))], keep_fp32="auto")
    return retype(case.graph, "fp16", keep_fp32=in_precision(case, Precision.FP16).keep_fp32).graph


def by_autocast(path: Path) -> ir.Model:
    from modelopt.onnx.autocast import convert_to_mixed_precision  # type: ignore[import-not-found]

    inputs = str(path.with_suffix(".npz"))
    return load_graph(convert_to_mixed_precision(str(path), "fp16", calibration_data=inputs, providers=["cpu"]))


def nodes_in_fp32(model: ir.Model) -> int:
    """Casts and constants compute nothing, and are not counted."""
    types = element_types(model)
    return sum(node.op_type not in ("Cast", "Constant") and types.get(node.outputs[0]) == FLOAT for node in model.graph)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    for path in parser.parse_args().models:
        inputs = dict(np.load(path.with_suffix(".npz")))
        expected = evaluate(path, inputs).values
        for convert in (by_trtconform, by_autocast):
            model = convert(path)
            outputs = open_engine(model, Precision.FP16).run(inputs)
            error = max(relative_error(outputs[name], values) for name, values in expected.items())
            print(
                f"{path.stem}, {convert.__name__}: {nodes_in_fp32(model)} nodes in fp32, error {error:.2e}", flush=True
            )


if __name__ == "__main__":
    main()
