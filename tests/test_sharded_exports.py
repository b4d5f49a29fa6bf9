"""The sharders on published architectures, as torch exports them."""

import warnings

import pytest

from trtconform.graph.loading import load_graph
from trtconform.parallel.transformer.sharding import STRATEGIES, shard_model
from trtconform.reference.sharding.check import ShardingCheck

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = TEXT | {"intermediate_size": 96, "max_position_embeddings": 64}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER,
    "gpt2": TEXT,
    "bert": ENCODER,
    "vit": ENCODER | {"image_size": 32, "patch_size": 8},
    "albert": ENCODER | {"embedding_size": 32},
    "bloom": TEXT,
    "falcon": TEXT,
    "gpt_bigcode": TEXT,
    "gptj": TEXT | {"rotary_dim": 8},
    "mistral": DECODER | {"sliding_window": 4},
    "modernbert": ENCODER | {"pad_token_id": 0},
    "mpt": TEXT,
    "phi": ENCODER,
    "stablelm": DECODER,
}
EXPORTERS = {
    "script": {"dynamo": False, "opset_version": 17},
    "script-old": {"dynamo": False, "opset_version": 11},
    "dynamo": {"dynamo": True, "opset_version": 20},
    "dynamo-operator": {"dynamo": True, "opset_version": 23},
}
BY_DYNAMO = ("qwen3", "gpt2", "bert", "vit")


def make(name, attention):
    """The module, and a function that makes its inputs."""
    import torch
    import transformers

    class Wrapped(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, mask=None):
            return self.inner(x, attention_mask=mask)[0]

    def tokens(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[1:, -1] = 0
        return {"x": torch.randint(128, (batch, length)), "mask": mask}

    torch.manual_seed(0)
    if name == "torch":  # attention on tensors of [sequence, batch, hidden]
        layer = torch.nn.TransformerEncoderLayer(64, 4, 96)
        return torch.nn.TransformerEncoder(layer, 2), lambda batch, length: {"x": torch.randn(12, 3, 64)}
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name], use_cache=False)
    module = Wrapped(transformers.AutoModel.from_config(config, attn_implementation=attention))
    if name == "vit":
        return module, lambda batch, length: {"x": torch.randn(batch, 3, 32, 32)}
    return module, tokens


def export(name, exporter, path):
    import torch

    module, make_inputs = make(name, "eager" if exporter == "script-old" else None)
    inputs = make_inputs(2, 12)
    axes = {key: {0: "batch", 1: "length"} if value.ndim == 2 else {0: "batch"} for key, value in inputs.items()}
    options = dict(EXPORTERS[exporter], input_names=list(inputs), verbose=False)
    if name != "torch":
        options["dynamic_shapes" if options["dynamo"] else "dynamic_axes"] = axes
    with torch.no_grad():
        for weight in module.parameters():  # the libraries start the biases at 0, and the scores near it
            weight.normal_(0, weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), tuple(inputs.values()), path, **options)
    return [{key: value.numpy() for key, value in sample.items()} for sample in (inputs, make_inputs(3, 7))]


@pytest.mark.parametrize(
    ("name", "exporter"),
    [(name, "script") for name in (*CONFIGS, "torch")]
    + [(name, "script-old") for name in ("bert", "vit")]
    + [(name, "dynamo") for name in ("llama", *BY_DYNAMO)]
    + [(name, "dynamo-operator") for name in BY_DYNAMO[1:]],
)
def test_every_layer_is_sharded_and_right_at_another_shape(name, exporter, tmp_path):
    traced, other = export(name, exporter, tmp_path / "model.onnx")
    model = load_graph(tmp_path / "model.onnx")
    for strategy in STRATEGIES:
        made = shard_model(model, strategy, 2, traced)
        assert made.summary == "2 of 2 attention layers, 2 of 2 MLPs", strategy
        assert ShardingCheck(made, model).fault(other) is None, strategy
