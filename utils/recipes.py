"""The recipes. Each sets only what differs from the defaults in config.py, or from its base recipe."""

from dataclasses import replace

from .config import Recipe
from .errors import UserError

PART1 = Recipe(
    network="plain",
    options={"channels": "16,32,32,32", "kernel": 5, "hidden": 128, "extra_layer": False, "antialias": False},
    dataset="imm",
    whole_image=True,
    nose_only=True,
    epochs=25,
    size=80,
    grey=True,
    batch=4,
    mirror=True,
    rotate=10.0,
    shift=0.06,
    zoom=0.05,
)

PART2 = replace(PART1, nose_only=False).with_overrides(size=160, channels="16,32,32,32,32", epochs=60)

PART3 = Recipe(
    network="pooled",
    options={"backbone": "resnet18.a1_in1k", "pretrained": True, "antialias": False},
    epochs=10,
    size=224,
    grey=True,
)

PART3_RESNET50 = PART3.with_overrides(
    backbone="resnet50.a1_in1k", epochs=50, lr=1e-4, weight_decay=1e-5, batch=64, warmup=0.0, hold=1.0, contrast=0.3
)

BACKBONE_OPTIONS = PART3.options | {"finest": 8, "coarsest": 16, "width": 96, "freeze_stem": True}

DENSE = Recipe(  # the base of the recipes below
    network="dense",
    options=BACKBONE_OPTIONS | {"error_head": True},
    minutes=10.0,
    start_size=64,
    size=192,
    optimizer="adamw",
    lr=3e-3,
    weight_decay=0.05,
    loss="l1",
    mirror=True,
    rotate=25.0,
    zoom=0.13,
    shift=0.04,
    contrast=0.2,
    tint=0.1,
    negatives=0.02,
    occlude=0.25,
    mirror_average=True,
)

KAGGLE_CPU = DENSE.with_overrides(
    size=160,
    lr=4e-3,
    weight_decay=0.15,
    hold=0.3,
    rotate=16.0,  # weak augmentation, because a CPU trains for only about 12 epochs
    zoom=0.09,
    shift=0.03,
    occlude=0.15,
)

KAGGLE_GPU = DENSE.with_overrides(
    backbone="resnet34.a1_in1k",
    coarsest=32,
    width=128,
    freeze_stem=False,
    start_size=128,
    size=256,
    size_step=64,  # cuDNN benchmarks its algorithms again for each size
    batch=96,
    weight_decay=0.15,  # strong regularization, because a GPU trains for about 100 epochs
    occlude=0.4,
    shade=0.15,
    blur=0.15,
)

KAGGLE_LARGE = KAGGLE_GPU.with_overrides(minutes=30.0)

PART4 = replace(KAGGLE_CPU, network="unet", options=BACKBONE_OPTIONS, negatives=0.0).with_overrides(
    finest=4, width=48, size=160, span=1.6, mirror_average=False
)  # a point cannot lie outside its heat map, so the crop is wider

FINETUNE = replace(DENSE, dataset="points").with_overrides(
    backbone="resnet34.a1_in1k",  # the backbone of the shipped default
    start_from="default",
    minutes=2.0,
    start_size=0,
    batch=8,
    lr=2e-3,
    zoom=0.2,  # labelled, detected and user-supplied boxes differ in size
    shift=0.07,
    shade=0.15,
    blur=0.1,
)

REALTIME = replace(DENSE, network="tiny", options={"width": 16, "error_head": True}).with_overrides(
    size=112, batch=32, lr=1e-2, minutes=20.0, rotate=20.0, shade=0.2, mirror_average=False, int8=True
)

EMTCNN = replace(DENSE, network="emtcnn", options={"dilation": 2, "coordconv": True}).with_overrides(
    start_size=0,
    size=64,
    batch=32,
    lr=1.5e-3,
    head_lr_scale=0.05,  # each point has 1,120 input features, whose updates accumulate
    minutes=45.0,
    x_weight=0.6,
    occlude=0.4,
    negatives=0.0,
    speckle=0.25,
    mirror_average=False,
)

EMTCNN_PLAIN = EMTCNN.with_overrides(dilation=1, coordconv=False, x_weight=0.8)

DETECTOR = Recipe(
    network="cascade",
    options={"mtcnn": False, "pretrained": True, "freeze_stem": True},  # the last two configure O-Net
    dataset="wider",
    trainer="cascade",
    minutes=35.0,
    optimizer="adamw",
    lr=3e-3,
    weight_decay=0.05,
    batch=64,
    mirror=True,
    rotate=30.0,
    shift=0.0,  # the window sampler applies its own shift, so that each window's IoU is known
    brightness=0.4,
    contrast=0.6,
    saturation=0.9,
    tint=0.2,
    shade=0.25,
    occlude=0.1,
    paste=0.25,
    int8=True,
)

FOREST = Recipe(
    network="forest",
    options={"lzm": True, "poses": True, "images": 1500, "patches": 200, "depth": 20, "pose_trees": 15, "tests": 256},
    dataset="lfw",
    trainer="forest",
    epochs=10,  # the tree count for each pose
    size=130,
    span=1.3,
    grey=True,
    mirror=True,
    rotate=8.0,
    zoom=0.06,
)

RECIPES = {
    "part1": PART1,
    "part2": PART2,
    "part3": PART3,
    "part3-resnet50": PART3_RESNET50,
    "part4": PART4,
    "kaggle": KAGGLE_CPU,  # see GPU_VARIANTS
    "kaggle-cpu": KAGGLE_CPU,
    "kaggle-gpu": KAGGLE_GPU,
    "kaggle-large": KAGGLE_LARGE,
    "finetune": FINETUNE,
    "realtime": REALTIME,
    "emtcnn": EMTCNN,
    "emtcnn-plain": EMTCNN_PLAIN,
    "detector": DETECTOR,
    "forest": FOREST,
}
GPU_VARIANTS = {"kaggle": "kaggle-gpu"}  # the recipe of a run that starts on a GPU; otherwise it is NAME-cpu


def get_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise UserError(f"recipe must be one of {', '.join(RECIPES)}, got {name!r}.")
    return RECIPES[name]
