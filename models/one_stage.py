"""A one-stage detector like BlazeFace and YuNet: one pass over an image proposes faces of many sizes."""

from torch import Tensor, nn
from torch.nn.functional import interpolate

from . import IMAGENET_GAIN
from .tiny import TinyBackbone, make_conv_block

WIDTH = 16
PRIOR_LOGIT = -4  # few cells contain a face; without this initial bias, the negatives dominate the initial loss


class OneStageNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = TinyBackbone(3, WIDTH)
        self.lateral = nn.Conv2d(6 * WIDTH, 3 * WIDTH, 1)
        self.mix = make_conv_block(3 * WIDTH, 2 * WIDTH)
        self.points = nn.Conv2d(2 * WIDTH, 4, 1)
        self.points.load_state_dict({"weight": 0.1 * self.points.weight, "bias": Tensor([PRIOR_LOGIT, 0, 0, 0])})

    def forward(self, images: Tensor) -> Tensor:
        """Return (N, H / 8, W / 8, 4): each cell's face logit, and the shift and log scale of its anchor box."""
        fine_map, coarse_map = self.backbone(IMAGENET_GAIN * images)
        merged_map = fine_map + interpolate(self.lateral(coarse_map), scale_factor=2)
        outputs: Tensor = self.points(self.mix(merged_map))
        return outputs.float().permute(0, 2, 3, 1)
