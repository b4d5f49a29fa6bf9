"""Published architectures as ONNX files with inputs: ``python -m benchmarks.architectures FOLDER [NAME ...]``.

It takes torch, transformers, timm and torchvision. Without names it exports all that have random weights. The trained
models are fetched from huggingface.co.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers

TEXT = {"vocab_size": 256, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
ENCODER = TEXT | {"intermediate_size": 192, "max_position_embeddings": 64}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0}
VISION = ENCODER | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 256, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
SEQ2SEQ |= {f"{half}_attention_heads": 2 for half in ("encoder", "decoder")}
SEQ2SEQ |= {f"{half}_ffn_dim": 128 for half in ("encoder", "decoder")}
PROSE = "The committee met on Tuesday and, after a long debate about the harbour, agreed to publish its report in May."


@dataclass(frozen=True)
class Architecture:
    make: Callable[[], torch.nn.Module]
    inputs: Callable[[], dict[str, torch.Tensor]]
    dynamo: bool = False
    """Which of torch's two exporters writes it."""
    dynamic: bool = False
    trained: bool = False


def tokens(batch=2, length=16):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, -3:] = 0
    return {"input_ids": torch.randint(3, 256, (batch, length)), "attention_mask": mask}


def token_pairs():
    return tokens() | {"decoder_input_ids": torch.randint(3, 256, (2, 8))}


def pixels(side, name="x", batch=1):
    return lambda: {name: torch.randn(batch, 3, side, side)}


def speech(bins, frames):
    return lambda: {"input_features": torch.randn(1, bins, frames) / 2, "decoder_input_ids": torch.arange(3, 11)[None]}


def chirp():
    time = torch.linspace(0, 1, 16_000)
    tone = torch.sin(2 * np.pi * 220 * time * (1 + time)) * torch.sin(9 * time)
    return {"input_values": (tone + 0.3 * torch.randn(16_000))[None]}


def hf(kind, config, inputs=tokens, *, attention="eager", dynamo=False, dynamic=False, **changes):
    def make():
        settings = transformers.AutoConfig.for_model(kind, **config | changes)
        return transformers.AutoModel.from_config(settings, attn_implementation=attention)

    return Architecture(make, inputs, dynamo, dynamic)


def from_timm(name, side=64, *, dynamo=False, dynamic=False, **changes):
    return Architecture(lambda: timm.create_model(name, num_classes=40, **changes), pixels(side), dynamo, dynamic)


def from_torchvision(name, side=64, **changes):
    return Architecture(lambda: torchvision.models.get_model(name, num_classes=40, **changes), pixels(side))


def trained(repository, kind, inputs=None, **more):
    def prose():
        encoded = transformers.AutoTokenizer.from_pretrained(repository)(PROSE, return_tensors="pt")
        return {name: encoded[name] for name in ("input_ids", "attention_mask")} | more

    def make():
        loader = getattr(transformers, f"AutoModel{kind}")
        return loader.from_pretrained(repository, attn_implementation="eager", dtype=torch.float32)

    return Architecture(make, inputs or prose, dynamo=True, trained=True)


class BestBoxes(torch.nn.Module):
    """A trained DETR with the TopK that it is deployed with. Each row of the output is a box and its score."""

    def __init__(self, repository):
        super().__init__()
        self.detector = transformers.AutoModelForObjectDetection.from_pretrained(
            repository, attn_implementation="eager"
        )

    def forward(self, x):
        found = self.detector(pixel_values=x)
        scores, queries = found.logits.softmax(-1)[..., :-1].amax(-1).topk(20)
        boxes = found.pred_boxes.gather(1, queries[..., None].expand(-1, -1, 4))
        return torch.cat([boxes, scores[..., None]], -1)


_IMAGE = pixels(32, "pixel_values", 2)
_SEGFORMER = {"depths": [1] * 4, "hidden_sizes": [32, 64, 96, 128], "num_attention_heads": [1, 2, 3, 4]}
_POOLFORMER = {"num_classes": 40, "depths": (1, 1, 2, 1), "dims": (32, 32, 64, 64)}
_T5 = {"vocab_size": 256, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1}
_ANSWER = torch.tensor([[0, 37, 4492, 1736, 30, 2818]])
_GMLP = {"mlp_ratio": 4, "block_layer": timm.models.mlp_mixer.SpatialGatingBlock, "mlp_layer": timm.layers.GatedMlp}
_SWIN = {"embed_dim": 24, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4, "img_size": 32}

ARCHITECTURES = {
    "bert": hf("bert", ENCODER, dynamic=True),
    "bert-wide": hf("bert", {"vocab_size": 256, "num_hidden_layers": 1}, lambda: tokens(1), attention="sdpa"),
    "gpt2": hf("gpt2", TEXT, n_positions=64),
    "llama": hf("llama", DECODER, dynamo=True, attention="sdpa"),
    "qwen3": hf("qwen3", DECODER, dynamic=True),
    "gemma2": hf("gemma2", DECODER),
    "t5": hf("t5", _T5, token_pairs),
    "whisper": hf("whisper", SEQ2SEQ, speech(80, 64), dynamo=True, max_source_positions=32),
    "deberta-v2": hf("deberta-v2", ENCODER, relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "dinov2": hf("dinov2", VISION, _IMAGE, attention="sdpa"),
    "segformer": hf("segformer", _SEGFORMER, pixels(64, "pixel_values")),
    "resnet": from_timm("resnet26", channels=(16, 24, 32, 64), dynamic=True),
    "mobilenetv3": from_timm("mobilenetv3_small_050"),
    "efficientnet": from_timm("test_efficientnet", dynamo=True),
    "efficientnet-gn": from_timm("test_efficientnet_gn"),
    "convnext": from_timm("convnext_atto", dims=(24, 32, 48, 64), depths=(1, 1, 2, 1)),
    "swin": from_timm("swin_tiny_patch4_window7_224", 32, **_SWIN),
    "vit": from_timm("test_vit", img_size=64, depth=2, dynamo=True),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "distilbert": hf("distilbert", TEXT, hidden_dim=192, attention="sdpa"),
    "roberta": hf("roberta", ENCODER, dynamo=True),
    "gpt-neox": hf("gpt_neox", ENCODER),
    "phi3": hf("phi3", DECODER),
    "opt": hf("opt", TEXT, ffn_dim=192, word_embed_proj_dim=96, max_position_embeddings=64),
    "bart": hf("bart", SEQ2SEQ, token_pairs),
    "clip-vision": hf("clip_vision_model", VISION, _IMAGE),
    "mixer": Architecture(lambda: timm.models.MlpMixer(40, 64, num_blocks=2, embed_dim=96), pixels(64)),
    "mobilevit": from_timm("mobilevit_xxs"),
    "densenet": Architecture(lambda: torchvision.models.DenseNet(16, (2, 3, 2), 32, num_classes=40), pixels(64)),
    "mnasnet": from_torchvision("mnasnet0_5"),
    "segformer-b0": hf("segformer", {}, pixels(128, "pixel_values")),
    "mistral": hf("mistral", DECODER, attention="sdpa", sliding_window=8),
    "falcon": hf("falcon", TEXT),
    "bloom": hf("bloom", TEXT),
    "gptj": hf("gptj", TEXT, rotary_dim=16, n_positions=64),
    "olmo2": hf("olmo2", DECODER),
    "albert": hf("albert", ENCODER, embedding_size=32),
    "mpnet": hf("mpnet", ENCODER),
    "modernbert": hf("modernbert", ENCODER, pad_token_id=0, local_attention=8),
    "pegasus": hf("pegasus", SEQ2SEQ, token_pairs, max_position_embeddings=64),
    "beit": hf("beit", VISION, _IMAGE, use_relative_position_bias=True),
    "poolformer": Architecture(lambda: timm.models.MetaFormer(**_POOLFORMER), pixels(64)),
    "xcit": from_timm("xcit_nano_12_p16_224", img_size=64, depth=2, embed_dim=64, cls_attn_layers=1),
    "pvt-v2": from_timm("pvt_v2_b0", depths=(1, 1, 1, 1), embed_dims=(16, 32, 40, 64)),
    "res2net": from_timm("res2net50_26w_4s", layers=[1, 1, 1, 1], channels=(32, 32, 64, 64)),
    "regnet": from_timm("regnety_002"),
    "mobilenetv2": from_torchvision("mobilenet_v2", width_mult=0.35),
    "gemma3": hf("gemma3_text", DECODER, sliding_window=8, dynamo=True),
    "starcoder2": hf("starcoder2", DECODER, attention="sdpa"),
    "stablelm": hf("stablelm", DECODER),
    "cohere": hf("cohere", DECODER, dynamo=True),
    "granite": hf("granite", DECODER, attention_multiplier=0.2, residual_multiplier=0.5, dynamo=True),
    "codegen": hf("codegen", TEXT, num_attention_heads=4, rotary_dim=16, n_positions=64),
    "xglm": hf("xglm", TEXT, ffn_dim=192, max_position_embeddings=64),
    "electra": hf("electra", ENCODER, embedding_size=32, dynamic=True),
    "convbert": hf("convbert", ENCODER, embedding_size=96, num_attention_heads=4),
    "roformer": hf("roformer", ENCODER),
    "squeezebert": hf("squeezebert", ENCODER, embedding_size=96),
    "mt5": hf("mt5", _T5, token_pairs, num_decoder_layers=1),
    "siglip": hf("siglip_vision_model", VISION, _IMAGE, attention="sdpa", dynamo=True),
    "hubert": hf("hubert", ENCODER, lambda: {"input_values": torch.randn(1, 6000)}, conv_dim=[32] * 7),
    "ghostnet": from_timm("ghostnet_050"),
    "edgenext": from_timm("edgenext_xx_small", depths=(1, 1, 2, 1)),
    "cait": from_timm("cait_xxs24_224", img_size=64, depth=2, embed_dim=96, depth_token_only=1),
    "davit": from_timm("davit_tiny", depths=(1, 1, 1, 1), embed_dims=(24, 48, 48, 96), num_heads=(1, 2, 2, 4)),
    "gmlp": Architecture(lambda: timm.models.MlpMixer(40, 64, num_blocks=2, embed_dim=96, **_GMLP), pixels(64)),
    "nfnet": from_timm("test_nfnet"),
    "eva02": from_timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2, dynamo=True),
    "repvit": from_timm("repvit_m0_9", embed_dim=(16, 32, 48, 64), depth=(1, 1, 2, 1)),
    "dla": from_timm("dla46x_c"),
    "efficientvit": from_timm("efficientvit_b0", head_widths=(128, 160)),
    "distilgpt2": trained("distilbert/distilgpt2", "ForCausalLM"),
    "SmolLM2-135M-Instruct": trained("HuggingFaceTB/SmolLM2-135M-Instruct", "ForCausalLM"),
    "distilbert-sst2": trained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "ForSequenceClassification"
    ),
    "t5-small": trained("google-t5/t5-small", "", decoder_input_ids=_ANSWER),
    "whisper-tiny": trained("openai/whisper-tiny", "", speech(80, 3000)),
    "dinov2-small": trained("facebook/dinov2-small", "", pixels(224, "pixel_values")),
    "resnet-50": trained("microsoft/resnet-50", "ForImageClassification", pixels(224, "pixel_values")),
    "detr": Architecture(lambda: BestBoxes("facebook/detr-resnet-50"), pixels(256), dynamo=True, trained=True),
    "ms-marco-MiniLM": trained("cross-encoder/ms-marco-MiniLM-L6-v2", "ForSequenceClassification"),
    "flan-t5-small": trained("google/flan-t5-small", "", decoder_input_ids=_ANSWER),
    "wav2vec2-base": trained("facebook/wav2vec2-base-960h", "ForCTC", chirp),
    "vit-base": trained("google/vit-base-patch16-224", "ForImageClassification", pixels(224, "pixel_values")),
    "whisper-base": trained("openai/whisper-base", "", speech(80, 3000)),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs):
        if self.names == ["x"]:
            return self.model(*inputs)
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def randomize(model, inputs):
    """Weights with which every branch counts, as after training. The libraries start many at 0 or 1."""
    for name, weight in model.named_parameters():
        if weight.squeeze().ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        elif "bias" in name:
            weight.normal_(0, 0.1)
        else:
            weight.uniform_(0.5, 1.2)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    if norms:
        model(*(torch.randn(16, *value.shape[1:]) for value in inputs))
    model.eval()


def export(name, folder):
    """Write NAME.onnx and NAME.npz."""
    architecture = ARCHITECTURES[name]
    torch.manual_seed(0)
    inputs = architecture.inputs()
    inner = architecture.make()
    if hasattr(inner, "config"):
        inner.config.use_cache = False
    model = FirstOutput(inner, list(inputs)).eval()
    options = {"dynamo": architecture.dynamo, "opset_version": 20 if architecture.dynamo else 17}
    if architecture.dynamic:
        options["dynamic_axes"] = {key: {0: "batch"} if key == "x" else {0: "batch", 1: "length"} for key in inputs}
    with torch.no_grad():
        if not architecture.trained:
            randomize(model, inputs.values())
        path = folder / f"{name}.onnx"
        arguments = tuple(inputs.values())
        torch.onnx.export(
            model, arguments, path, input_names=list(inputs), external_data=False, verbose=False, **options
        )
    np.savez(folder / f"{name}.npz", **{key: value.numpy() for key, value in inputs.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    for wanted in sys.argv[2:] or [name for name, known in ARCHITECTURES.items() if not known.trained]:
        export(wanted, target)
