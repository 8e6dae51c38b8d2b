"""The Recipe type. Each of its settings, and each option of its network, is a flag of train.py."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from .errors import UserError

if TYPE_CHECKING:  # the methods import numpy when they are called, since it would double the time of --help
    from .geometry import FloatArray

CENTER_Y_OFFSET = 0.05  # in box heights; dlib's boxes exclude the chin, so a crop is centered below its box
MAX_SPAN = 1.8  # in box widths: the region that the cache stores around a face
MIN_PROGRESSIVE_SIZE_PX = 32
FULL_SIZE_PROGRESS = 0.8  # the fraction of the budget at which the input width reaches --size

BUILTIN_NETWORKS = ("plain", "pooled", "dense", "unet", "tiny", "emtcnn")
FIXED_SIZE_NETWORKS = ("plain", "emtcnn")  # they flatten a feature map, so its size cannot change
DENSE_HEAD_NETWORKS = ("dense", "tiny")

_BUDGET_SETTINGS = {"minutes", "epochs", "seed"}
_PIXEL_SETTINGS = {"brightness", "contrast", "saturation", "tint", "shade", "occlude", "paste", "blur", "speckle"}
_OPTIMIZER_SETTINGS = {"optimizer", "lr", "head_lr_scale", "weight_decay", "batch", "warmup", "hold"}
POST_TRAINING_SETTINGS = {"mirror_average", "onnx", "int8"}  # a finished run accepts these without retraining
SUPPORTED_SETTINGS = {  # by trainer; a trainer that is not listed supports every setting
    "cascade": _BUDGET_SETTINGS | _OPTIMIZER_SETTINGS | _PIXEL_SETTINGS | {"mirror", "rotate", "int8"},
    "forest": _BUDGET_SETTINGS | {"size", "span", "mirror", "rotate", "zoom", "shift", "mirror_average"},
    "external": POST_TRAINING_SETTINGS | {"epochs", "size", "span", "grey", "fold", "all_data"},  # see save_run
}
ACCEPTED_TYPES: dict[type, type] = {float: Real, int: Integral, bool: Integral}  # keyed by the declared type


def _setting(default: Any, help_text: str, minimum: float = 0, maximum: float = math.inf, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help_text, "range": (minimum, maximum), **metadata})


def _augmentation(default: Any, help_text: str, maximum: float = 1) -> Any:
    return _setting(default, help_text, maximum=maximum, is_augmentation=True)


@dataclass(frozen=True)
class Recipe:
    network: str  # a key of NETWORKS in models/__init__.py, a path such as "models.mine.Mine", or "nets.py:NoseNet"
    options: dict[str, Any]  # the arguments of that network
    dataset: str = "ibug"  # the directory in data/ that it trains on without --data
    trainer: Literal["loop", "cascade", "forest", "external"] = "loop"  # see training/runner.py
    whole_image: bool = False  # the input is the whole 4:3 image, not a square crop around a face
    nose_only: bool = False  # the only target is the tip of the nose

    minutes: float = _setting(0.0, "wall time of the command, summed over restarts")
    epochs: int = _setting(0, "passes over the training faces, instead of --minutes")
    seed: int = _setting(
        0, "random seed of the weights, the order and the augmentation; default: random", maximum=2**32
    )
    all_data: bool = _setting(False, "train on the validation faces too; the run then has no held-out score")
    fold: str = _setting("", "K/N: split the images into N folds, validate on fold K (from 1) and train on the rest")
    start_from: str = _setting("", "a finished run or a shipped model to fine-tune; a different scheme gets a new head")

    size: int = _setting(128, "width of the network's input in pixels", 12, 1024)
    start_size: int = _setting(0, "the initial input width, which increases to --size; 0 for a constant size")
    size_step: int = _setting(16, "increment of the input width in pixels; fewer distinct sizes are faster on a GPU", 1)
    span: float = _setting(1.4, "width of the crop, in box widths", 0.5, MAX_SPAN)
    grey: bool = _setting(False, "one input channel instead of three")

    optimizer: str = _setting("adam", "adam, as in the course, or adamw", choices=("adam", "adamw"))
    lr: float = _setting(1e-3, "the peak learning rate of every weight that is not frozen", minimum=1e-12)
    head_lr_scale: float = _setting(1.0, "the learning rate of the layer named `points`, as a multiple of --lr")
    weight_decay: float = _setting(0.0, "an L2 penalty in adam; decoupled weight decay in adamw")
    batch: int = _setting(16, "faces per step, on each GPU", minimum=2)
    warmup: float = _setting(0.05, "fraction of the budget in which the learning rate increases", maximum=0.9)
    hold: float = _setting(0.0, "fraction of the budget after which the learning rate decays linearly to 0", maximum=1)
    loss: str = _setting("mse", "mse, l1, smooth_l1, wing, or FILE.py:NAME of your own loss(prediction, target)")
    heatmap_weight: float = _setting(0.01, "the weight of the divergence between heat maps and their Gaussian targets")
    x_weight: float = _setting(0.5, "the weight of x in the loss; the weight of y is 1 minus this", maximum=1)

    mirror: bool = _augmentation(False, "flip half of the faces horizontally")
    rotate: float = _augmentation(15.0, "maximum rotation, in degrees", maximum=180)
    zoom: float = _augmentation(0.0, "maximum relative change of scale")
    shift: float = _augmentation(0.045, "maximum translation, as a fraction of the crop")
    wide_jitter: float = _augmentation(0.0, "fraction of the faces that get 2.5 times --rotate, --zoom and --shift")
    align: float = _augmentation(0.0, "fraction of the crops that are fitted to the points, not to the box")
    negatives: float = _augmentation(0.0, "fraction of the crops that show no usable face, for the error head", 0.5)
    close_eyes: float = _augmentation(0.0, "fraction of the faces whose eyes are closed by a warp; iBUG only")
    profile: float = _augmentation(0.0, "fraction of the faces whose yaw or pitch is increased by a warp; iBUG only")
    brightness: float = _augmentation(0.3, "maximum relative change of brightness")
    contrast: float = _augmentation(0.0, "maximum relative change of contrast")
    saturation: float = _augmentation(0.3, "maximum relative change of saturation")
    tint: float = _augmentation(0.0, "maximum relative change of each color channel's gain")
    shade: float = _augmentation(0.0, "fraction of the faces that get a shadow")
    occlude: float = _augmentation(0.0, "fraction of the faces that get a filled rectangle")
    paste: float = _augmentation(0.0, "fraction of the faces that are partly occluded by a patch of a second image")
    blur: float = _augmentation(0.0, "fraction of the faces that are blurred")
    speckle: float = _augmentation(0.0, "fraction of the faces that get salt-and-pepper noise")

    mirror_average: bool = _setting(False, "test-time augmentation: also predict on a flipped crop, and average")
    onnx: bool = _setting(False, "also write model.onnx, with which prediction starts faster and needs no torch")
    int8: bool = _setting(False, "as --onnx, but quantized to 8 bits, which is faster")

    @property
    def has_builtin_network(self) -> bool:
        return self.network in BUILTIN_NETWORKS

    @property
    def has_user_network(self) -> bool:
        """True for a network from --network, train_model() or save_run(), which `network` only labels."""
        return ":" in self.network

    @property
    def has_user_loss(self) -> bool:
        return ":" in self.loss

    @property
    def has_dense_head(self) -> bool:
        return self.network in DENSE_HEAD_NETWORKS

    @property
    def is_realtime(self) -> bool:
        return self.network == "tiny"

    @property
    def settings(self) -> dict[str, Any]:
        """The current value of each setting and network option that a flag can override."""
        supported_names = SUPPORTED_SETTINGS.get(self.trainer, SETTINGS)
        return {name: getattr(self, name) for name in SETTINGS if name in supported_names} | self.options

    def with_overrides(self, **overrides: Any) -> "Recipe":
        """Return a copy with validated `overrides`. `network` is the label of a user's network."""
        if (network := overrides.pop("network", self.network)) != self.network:
            return self._with_user_network(network).with_overrides(**overrides)
        overrides = {name: self._validate_setting(name, value) for name, value in overrides.items()}
        if overrides.get("pretrained") is False and "freeze_stem" in self.options:
            overrides["freeze_stem"] = False  # random filters must be trained
        if overrides.get("optimizer") == "adam" and self.optimizer == "adamw":
            overrides.setdefault("weight_decay", 0.0)  # as an L2 penalty, AdamW's value would dominate the loss
        if ":" in overrides.get("loss", "") and overrides.setdefault("x_weight", 0.5) != 0.5:
            raise UserError("--x-weight does not apply to your own --loss. Weight the coordinates in that function.")
        if "minutes" in overrides or "epochs" in overrides:
            overrides = {"minutes": 0.0, "epochs": 0} | overrides
            if bool(overrides["minutes"]) == bool(overrides["epochs"]):
                raise UserError(
                    "Exactly one of --minutes and --epochs must be greater than 0, "
                    f"got {overrides['minutes']:g} and {overrides['epochs']}."
                )
        options = {name: overrides.pop(name, value) for name, value in self.options.items()}
        return replace(self, options=options, **overrides)

    def without_augmentation(self) -> "Recipe":
        names = [name for name, metadata in SETTINGS.items() if metadata.get("is_augmentation")]
        return replace(self, **{name: type(getattr(self, name))() for name in names})

    def diff_settings(self, other: "Recipe") -> dict[str, Any]:
        """Return the values of this recipe that differ from those of `other`."""
        values = asdict(self) | self.options
        other_values = asdict(other) | other.options
        del values["options"]
        # Compare as JSON, since a tuple is read back from settings.json as a list.
        return {name: value for name, value in values.items() if _to_json(value) != _to_json(other_values.get(name))}

    def _with_user_network(self, label: str) -> "Recipe":
        if self.trainer != "loop":
            raise UserError("--network replaces a landmark network, and this recipe has none. Use a different recipe.")
        return replace(self, network=label, options={}, start_from="", start_size=0, negatives=0.0)

    def _validate_setting(self, name: str, value: Any) -> Any:
        """Validate `value`, and convert it to the type of the setting `name`."""
        flag = to_flag_name(name)
        if name not in self.settings:
            option_flags = ", ".join(map(to_flag_name, self.options)) or "none"
            raise UserError(f"{flag} is not a setting of this recipe. The options of its model are: {option_flags}.")
        metadata: Any = SETTINGS.get(name, {})
        if metadata:
            expected_type = type(getattr(Recipe, name))
            if not isinstance(value, ACCEPTED_TYPES.get(expected_type, expected_type)):
                raise UserError(f"{name} must be of type {expected_type.__name__}, got {value!r}.")
            value = expected_type(value)
        if value not in metadata.get("choices", [value]):
            raise UserError(f"{name} must be one of {', '.join(metadata['choices'])}, got {value!r}.")
        minimum, maximum = metadata.get("range", (0, math.inf))
        if isinstance(value, int | float) and not (minimum <= value <= maximum and math.isfinite(value)):
            range_text = f"of at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:.10g}"
            raise UserError(f"{flag} {value} is out of range. Pass a number {range_text}.")
        if name == "start_size" and value and self.network in FIXED_SIZE_NETWORKS:
            raise UserError(f"--start-size needs a network that accepts any input size, not {self.network}. Omit it.")
        return value

    def get_crop_size(self, progress: float = 1) -> tuple[int, int]:
        """Return the (width, height) of the input when the fraction `progress` of the budget is used."""
        width = self.size
        if 0 < self.start_size < self.size and progress < FULL_SIZE_PROGRESS:
            exact_width = self.start_size + (self.size - self.start_size) * progress / FULL_SIZE_PROGRESS
            rounded_width = self.size_step * round(exact_width / self.size_step)
            width = min(self.size, max(MIN_PROGRESSIVE_SIZE_PX, rounded_width))
        height = width * 3 // 4 if self.whole_image else width
        return width, height

    def get_input_shape(self, progress: float = 1) -> tuple[int, int, int]:
        width, height = self.get_crop_size(progress)
        return 1 if self.grey else 3, height, width

    def get_crop_transforms(self, boxes: "FloatArray") -> "FloatArray":
        from .geometry import get_crop_transforms

        if self.whole_image:
            return get_crop_transforms(boxes)
        return get_crop_transforms(boxes, self.span, CENTER_Y_OFFSET, square=True)

    def get_boxes(self, crop_transforms: "FloatArray") -> "FloatArray":
        """Return the square boxes of `crop_transforms`, which may be rotated: the inverse of get_crop_transforms."""
        import numpy as np

        from .geometry import get_crop_sizes, make_square_boxes, transform_points

        centers = transform_points(crop_transforms, np.array([[0.5, 0.5 - CENTER_Y_OFFSET / self.span]]))[:, 0]
        return make_square_boxes(centers, get_crop_sizes(crop_transforms)[:, 0] / self.span)


SETTINGS = {setting.name: setting.metadata for setting in fields(Recipe) if setting.metadata}


def _to_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def to_flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_flags(settings: dict[str, Any]) -> str:
    return " ".join(f"{to_flag_name(name)} {value}" for name, value in settings.items())
