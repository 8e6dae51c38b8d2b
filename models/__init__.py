"""Networks by name. Each takes (input_shape, mean_shape, **options), and maps images to points.

Images are (N, C, H, W), from -0.5 to 0.5. Points are (N, P, 2), normalized to the image size, in fp32.
Instead of points, a network may return (N, P, h, w) logits of heat maps.
"""

from importlib import import_module
from typing import Any

IMAGENET_GAIN = 4  # backbones expect a standard deviation of about 1, and these images have about 0.25

NETWORKS = {
    "plain": "models.plain.PlainCNN",
    "pooled": "models.pooled.PooledNet",
    "dense": "models.dense.DenseHeadNet",
    "unet": "models.unet.UNet",
    "tiny": "models.tiny.TinyNet",
    "emtcnn": "models.emtcnn.WideONet",
}
DETECTORS = {  # networks that output boxes, not points
    "one-stage": "models.one_stage.OneStageNet",
    "pnet": "models.cascade.create_pnet",
    "rnet": "models.cascade.create_rnet",
    "onet": "models.cascade.create_onet",
}


def get_network_class(name: str) -> Any:
    """`name` is a key of NETWORKS, or a dotted path. The module is imported on use, since importing timm is slow."""
    module_name, _, class_name = (NETWORKS | DETECTORS).get(name, name).rpartition(".")
    if module_name.startswith("models."):  # import it relative to this package, which may be facepoints.models
        module_name = module_name.removeprefix("models")
    return getattr(import_module(module_name, __name__), class_name)
