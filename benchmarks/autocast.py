"""``--keep-fp32 auto`` beside ModelOpt's AutoCast, which has to be installed: nodes in fp32, and the error in fp16.

    python -m benchmarks.autocast FOLDER [HUB_NAME...]

Each language model is exported into FOLDER. Both tools choose their nodes on the first prompt. Their graphs then run
every prompt on the cpu backend, and are held against the float64 oracle.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
import transformers

from trtconform import Case, Precision, Sample, retype
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.similarity import relative_error
from trtconform.graph.loading import load_graph
from trtconform.graph.types import FLOAT, element_types
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.fp32_search import in_precision

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "google/flan-t5-small",
)
PROMPTS = (
    "The three laws of motion say that a body stays at rest",
    "def fibonacci(n):\n    if n < 2:\n        return n",
    "Paris is the capital of France, and Rome is the",
    "In 1969, two astronauts walked on the Moon for the first time, while a third",
    "Dear Sir, I am writing to complain about",
    "What is 17 times 23? Let us work it out step by step.",
    "Once upon a time",
    "The patient was given 5 mg of the drug twice a day, and",
)


class Logits(torch.nn.Module):
    """An encoder-decoder gets the prompt on both sides."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.is_pair = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if self.is_pair else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        decoder = {"decoder_input_ids": ids} if self.is_pair else {}
        return self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False, **decoder).logits


def export(name: str, path: Path) -> list[dict[str, np.ndarray]]:
    """Returns the inputs for each prompt. The first are also saved beside the model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    samples = [{"ids": tokenizer(prompt, return_tensors="np")["input_ids"]} for prompt in PROMPTS]
    np.savez(path.with_suffix(".npz"), ids=samples[0]["ids"])
    if not path.exists():
        ports = {"input_names": ["ids"], "output_names": ["logits"], "dynamic_axes": {"ids": {1: "tokens"}}}
        example = (torch.from_numpy(samples[0]["ids"]),)
        torch.onnx.export(Logits(name).eval(), example, path, dynamo=False, opset_version=17, **ports)
    return samples


def by_trtconform(path: Path) -> ir.Model:
    case = Case(path.stem, path, [Sample("given", dict(np.load(path.with_suffix(".npz"))))], keep_fp32="auto")
    return retype(case.graph, "fp16", keep_fp32=in_precision(case, Precision.FP16).keep_fp32).graph


def by_autocast(path: Path) -> ir.Model:
    """It takes minutes, so its graph is kept."""
    from modelopt.onnx.autocast import convert_to_mixed_precision  # type: ignore[import-not-found]

    kept = path.with_suffix(".autocast.onnx")
    if not kept.exists():
        inputs = str(path.with_suffix(".npz"))
        onnx.save(convert_to_mixed_precision(str(path), "fp16", calibration_data=inputs, providers=["cpu"]), kept)
    return load_graph(kept)


def nodes_in_fp32(model: ir.Model) -> int:
    """Casts and constants compute nothing, and are not counted."""
    types = element_types(model)
    return sum(node.op_type not in ("Cast", "Constant") and types.get(node.outputs[0]) == FLOAT for node in model.graph)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    for name in options.models:
        path = options.folder / f"{name.rpartition('/')[2]}.onnx"
        samples = export(name, path)
        expected = [evaluate(path, inputs).values["logits"] for inputs in samples]
        for convert in (by_trtconform, by_autocast):
            model = convert(path)
            engine = open_engine(model, Precision.FP16)
            pairs = zip(samples, expected, strict=True)
            errors = np.array([relative_error(engine.run(inputs)["logits"], values) for inputs, values in pairs])
            print(
                f"{path.stem}, {convert.__name__}: {nodes_in_fp32(model)} nodes in fp32; error {errors[0]:.2e} on the "
                f"first prompt, {errors.mean():.2e} on average and {errors.max():.2e} at most",
                flush=True,
            )


if __name__ == "__main__":
    main()
