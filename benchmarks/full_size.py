"""On a GPU: the verdict's margin on long attentions, its cost at full size, and what the sketch of a golden catches.

python -m benchmarks.full_size
"""

import json
import tempfile
import time
from pathlib import Path

import torch

from fixtures.attention.case import attention_case
from fixtures.attention.data import tokens
from trtconform import Precision
from trtconform.backends import choice
from trtconform.compare.assess import assess
from trtconform.execute import building
from trtconform.processes.world import World
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.store import GoldenFile
from trtconform.runner.builders import plan_for

FAULTS = {
    "swapped shards": lambda y: y.copy_(y.roll(len(y) // 2, 0)),
    "last 128 rows stale": lambda y: y[-128:].copy_(y[:128]),
    "one row zeroed": lambda y: y[31_001].zero_(),
    "one head 10% too large": lambda y: y[..., 256:384].mul_(1.1),
    "all 2% too large": lambda y: y.mul_(1.02),
    "one NaN": lambda y: y[40_001, 0, 77].fill_(torch.nan),
    "one element off by 1": lambda y: y[40_001, 0, 77].add_(1),
    "one element off by the RMS": lambda y: y[40_001, 0, 77].add_(y[40_001].float().square().mean().sqrt()),
}


def cost(work):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    work()
    seconds, extra = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    copied = sum(event["args"]["bytes"] for event in events if "Memcpy DtoH" in event.get("name", ""))
    return f"{seconds:.2f} s, {extra / 2**20:.0f} MiB extra on the GPU, {copied / 2**20:.1f} MiB copied to the host"


def main():
    backend, case, world = choice.open_backend("tensorrt"), attention_case("full"), World()
    for precision in (Precision.FP16, Precision.BF16):
        engine, _ = building.load_engine(backend, plan_for(backend, case, precision, world), world)
        for length in (257, 4096, 16_384, 56_320):
            inputs = {"input": tokens(length, 1, 4096, seed="another")}
            outputs, whole = engine.run(inputs, on_device=True), expect(case, inputs, precision)
            margins = (assess(outputs, each).headroom for each in (whole, whole.compact()))
            print(precision, length, "tokens: headroom {:.0%} on every element, {:.0%} on the sketch".format(*margins))
        print("  judging every element:", cost(lambda: assess(outputs, whole)))  # noqa: B023

        sample = case.samples[-1]
        golden = GoldenFile(Path(__file__).parents[1] / "golden", case, sample, precision).load()
        outputs = engine.run(sample.inputs, on_device=True)
        print("  judging by the golden:", cost(lambda: assess(outputs, golden)))  # noqa: B023
        for name, inject in FAULTS.items():
            inject(wrong := outputs["output"].clone())
            print(f"  {name}: {'missed' if assess({'output': wrong}, golden) else 'caught'}")
        print("  a failing verdict:", cost(lambda: assess({"output": wrong.neg_().abs_()}, golden)))  # noqa: B023
        engine.close()


if __name__ == "__main__":
    main()
