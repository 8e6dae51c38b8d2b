"""The command-line flags for the settings of the recipes."""

import argparse
import sys
from typing import Any

from ..config import SETTINGS, to_flag_name
from ..recipes import RECIPES

OPTION_HELP = {  # help texts for the models' constructor parameters
    "backbone": "the name of any timm model",
    "pretrained": "start from the backbone's ImageNet weights",
    "antialias": "blur before each downsampling, as in Zhang's anti-aliased pooling",
    "finest": "the stride of the finest of the backbone's maps that the head reads",
    "coarsest": "the stride of the coarsest map that the head reads; the backbone's deeper layers are removed",
    "width": "channels of the head; in realtime, of the first layer",
    "error_head": "also predict each point's expected error, which gives the confidence",
    "freeze_stem": "freeze a ResNet's first convolution, which saves time",
    "channels": "output channels of each convolution, such as 16,32,32",
    "kernel": "the size of each convolution's kernel",
    "hidden": "units of the first fully connected layer",
    "extra_layer": "add an extra convolution",
    "dilation": "dilation of every second convolution; 1 for none",
    "coordconv": "append each pixel's x and y to the input channels of each convolution",
    "mtcnn": "propose faces with P-Net and R-Net, not with the one-stage network",
    "lzm": "use Local Zernike Moments in addition to the gray values",
    "poses": "train a forest for each head pose",
    "images": "training faces for each tree",
    "patches": "patches sampled from each face",
    "depth": "maximum depth of the trees that vote for points",
    "pose_trees": "trees that estimate the head pose",
    "tests": "candidate splits for each node of a tree",
}
TRUE_STRINGS = ("true", "yes", "on", "1")
FALSE_STRINGS = ("false", "no", "off", "0")


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Each recipe has its own defaults: see utils/recipes.py.")
    for name, value in _collect_settings().items():
        argument_options: dict[str, Any] = {"type": type(value), "metavar": "TEXT" if isinstance(value, str) else "N"}
        if isinstance(value, bool):
            argument_options = {"type": parse_bool, "nargs": "?", "const": True, "metavar": "false"}
        if name in SETTINGS:
            argument_options |= {"help": SETTINGS[name]["help"], "choices": SETTINGS[name].get("choices")}
        else:
            recipe_names = ", ".join(key for key, recipe in RECIPES.items() if name in recipe.options)
            argument_options["help"] = f"{OPTION_HELP.get(name, 'an option of the model')} ({recipe_names})"
        group.add_argument(to_flag_name(name), **argument_options)


def get_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were passed as flags."""
    names = ["network", *_collect_settings()]
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def parse_bool(text: str) -> bool:
    if text.lower() not in TRUE_STRINGS + FALSE_STRINGS:
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() in TRUE_STRINGS


def _collect_settings() -> dict[str, Any]:
    """Return a value for each setting of any recipe. If their types differ, use the recipe in sys.argv."""
    selected_recipes = [RECIPES[argument] for argument in sys.argv if argument in RECIPES][:1]
    recipes = [*RECIPES.values(), *selected_recipes]
    return {name: value for recipe in recipes for name, value in recipe.settings.items()}
