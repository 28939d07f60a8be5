"""The networks under test."""

from dataclasses import dataclass, field
from typing import Any, Literal

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Network:
    title: str
    library: Literal["timm", "torchvision", "transformers", "own"]
    source: str
    task: Literal["images", "sentences"] = "images"
    transformer: bool = False
    judged: bool = True
    """Whether its top class means anything. If not, it is measured for speed only."""
    evaluation_size: int = 1000
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    options: dict[str, Any] = field(default_factory=dict)

    def build(self) -> Any:
        """The float model. torchvision's and our own have seeded random weights."""
        if self.library == "timm":
            import timm

            return timm.create_model(self.source, pretrained=True).eval()
        if self.library in ("torchvision", "own"):
            import torch
            import torchvision

            from benchmarks import architectures

            torch.manual_seed(0)
            if self.library == "own":
                return getattr(architectures, self.source)(**self.options).eval()
            model = torchvision.models.get_model(self.source, **self.options)
            detects = self.source in torchvision.models.list_models(torchvision.models.detection)
            return (architectures.Detector(model) if detects else model).eval()
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.source)
        return getattr(transformers, config.architectures[0]).from_pretrained(self.source).eval()


MAIN = {
    "resnet18": Network("ResNet-18", "timm", "resnet18.a1_in1k"),
    "resnet50": Network("ResNet-50", "timm", "resnet50.a1_in1k"),
    "mobilenetv2": Network("MobileNetV2", "torchvision", "mobilenet_v2", judged=False),
    "distilbert": Network(
        "DistilBERT",
        "transformers",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        task="sentences",
        transformer=True,
    ),
    "vit": Network(
        "ViT-B/16",
        "transformers",
        "google/vit-base-patch16-224",
        transformer=True,
        evaluation_size=150,
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
    ),
}

# Other families, whose times do not guide the tuning of kernels.
HELD_OUT = {
    "regnet": Network("RegNetY-400MF", "torchvision", "regnet_y_400mf", judged=False),
    "efficientnet": Network("EfficientNet-B0", "torchvision", "efficientnet_b0", judged=False),
    "googlenet": Network(
        "GoogLeNet",
        "torchvision",
        "googlenet",
        judged=False,
        options={"aux_logits": False, "init_weights": True},
    ),
    "squeezenet": Network("SqueezeNet 1.1", "torchvision", "squeezenet1_1", judged=False),
    "ssdlite": Network(
        "SSDlite",
        "torchvision",
        "ssdlite320_mobilenet_v3_large",
        judged=False,
        options={"weights_backbone": None},
    ),
    "unet": Network(
        "U-Net",
        "own",
        "UNet",
        judged=False,
        options={"dims": 2, "channels": 3, "widths": [16, 32, 64, 128, 256], "classes": 8},
    ),
    "minilm": Network(
        "MiniLM-L6",
        "transformers",
        "sentence-transformers/all-MiniLM-L6-v2",
        task="sentences",
        transformer=True,
        judged=False,
    ),
}

NETWORKS = MAIN | HELD_OUT
GROUPS = {"main": list(MAIN), "held-out": list(HELD_OUT), "all": list(NETWORKS)}
