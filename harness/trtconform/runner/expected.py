"""`Expected` and `judge`: the pipeline's verdict on outputs that the caller holds."""

from collections.abc import Sequence

import numpy as np

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.compare.assess import Tolerances
from trtconform.compare.verdict import Verdict
from trtconform.errors import InputError
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.quantized import is_quantized
from trtconform.graph.retype import retyped
from trtconform.judging.context import Context
from trtconform.judging.kernels import as_one_kernel
from trtconform.judging.outputs import judge_outputs
from trtconform.judging.references import References
from trtconform.model.arithmetic import TENSOR_CORES, Arithmetic
from trtconform.model.checklist import AS_ONE_KERNEL, Subject
from trtconform.model.precision import Precision
from trtconform.model.samples import Precomputed, Sample
from trtconform.plugins.plugin import Plugin
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.preparing import prepare
from trtconform.processes.world import World
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.judging import judge_named
from trtconform.reference.mixed import expect_mixed
from trtconform.runner.fp32_search import in_precision


class Expected:
    """The expected outputs of a model for one set of inputs, with their error budgets.

    Making it runs the oracle, and measures the expected rounding error. It then judges any number of outputs at little
    cost, and can be pickled.

    Args:
        model_path: An ONNX model, or its path.
        inputs: NumPy arrays or torch tensors, by name.
        precision: That of the engines: ``"fp32"``, ``"tf32"``, ``"fp16"`` or ``"bf16"``.
        keep_fp32: Names of nodes, or shell wildcards, that the engines compute in fp32.
        plugins: Those that the model's nodes use, each with its reference function.

    Raises:
        TrtconformError: The model or the inputs cannot be used.

    Example:
        >>> expected = trtconform.Expected("model.onnx", inputs, "fp16")
        >>> for engine in engines:
        ...     assert expected.judge(engine.run(inputs))
    """

    def __init__(
        self,
        model_path: ModelSource,
        inputs: tensors.Tensors,
        precision: Precision | str = "fp16",
        *,
        keep_fp32: Sequence[str] = (),
        plugins: Sequence[Plugin] = (),
    ) -> None:
        self._precision = Precision.parse(precision)
        sample = Sample("given", {name: tensors.to_host(value) for name, value in inputs.items()})
        case = Case("model", load_graph(model_path), [sample], keep_fp32=keep_fp32, plugins=plugins)
        if self._precision.quantized and not is_quantized(case.graph):
            raise InputError(
                f"the model has no Q/DQ nodes. For {precision}, give the one that the engine was built from. "
                "Calibrated int8 is judged by trtconform.run, with the outputs in a Case."
            )
        case = in_precision(case, self._precision)
        self._case = ConvertedCase.made_from(case, precision=self._precision)
        self._expectation = expect_mixed(case, sample.inputs, self._precision)

    @property
    def values(self) -> dict[str, np.ndarray]:
        """The oracle's outputs, by name. Those of a floating-point type are in float64."""
        return {name: output.values for name, output in self._expectation.outputs.items()}

    def judge(
        self,
        outputs: tensors.Tensors,
        *,
        tolerances: Tolerances | None = None,
        arithmetic: Arithmetic = TENSOR_CORES,
        layers: tensors.Tensors | None = None,
    ) -> Verdict:
        """The verdict on one set of outputs. The arguments are those of `trtconform.judge`."""
        case = self._case.replace(outputs=[Precomputed(outputs)], tolerances=tolerances or {})
        (sample,) = case.samples
        prepared = prepare(case, self._precision, World())
        context = Context(prepared, References(case, self._precision, World()), arithmetic)
        kernels = None
        if layers is not None:
            typed = retyped(case.graph, self._precision, case.keep_fp32, careful=False).graph
            graph = KernelGraph(typed, self._precision, arithmetic)
            returned = {name: outputs[name] for name in graph.signature.outputs if name in outputs}
            kernels = judge_named(graph, sample.inputs, {**layers, **returned})
        verdict = judge_outputs(context, self._expectation, outputs, kernels=kernels).verdict
        if layers is None and verdict.passed and prepared.item(Subject.KERNELS, AS_ONE_KERNEL):
            whole = as_one_kernel(context, sample, outputs)
            return verdict.with_layers(whole) if whole.first_wrong else verdict
        return verdict


def judge(
    model_path: ModelSource,
    inputs: tensors.Tensors,
    outputs: tensors.Tensors,
    precision: Precision | str = "fp16",
    *,
    keep_fp32: Sequence[str] = (),
    tolerances: Tolerances | None = None,
    plugins: Sequence[Plugin] = (),
    arithmetic: Arithmetic = TENSOR_CORES,
    layers: tensors.Tensors | None = None,
) -> Verdict:
    """Judge outputs that were made anywhere: are they what a correct engine for this model gives for these inputs?

    To judge several sets of outputs for the same inputs, make one `Expected`.

    Args:
        model_path: An ONNX model, or its path.
        inputs: NumPy arrays or torch tensors, by name.
        outputs: The same, in the precision's type or a wider one.
        precision: That of the engine: ``"fp32"``, ``"tf32"``, ``"fp16"`` or ``"bf16"``.
        keep_fp32: Names of nodes, or shell wildcards, that the engine computes in fp32.
        tolerances: By output, a `Tolerance` to take the place of its error budget.
        plugins: Those that the model's nodes use, each with its reference function.
        arithmetic: The engine's allowances; by default TensorRT's. ``Arithmetic.ieee()`` is stricter.
        layers: The engine's inner tensors, by their names in the graph. Each is judged from those before it.

    Returns:
        The verdict. It is true if the outputs passed, and ``str()`` gives the reasons.

    Raises:
        TrtconformError: The model or the inputs cannot be used.

    Example:
        >>> verdict = trtconform.judge("model.onnx", {"x": x}, {"y": y}, "fp16")
        >>> assert verdict.passed, str(verdict)
    """
    expected = Expected(model_path, inputs, precision, keep_fp32=keep_fp32, plugins=plugins)
    return expected.judge(outputs, tolerances=tolerances, arithmetic=arithmetic, layers=layers)
