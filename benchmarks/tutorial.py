"""Part 3 as the tutorials write it: each sample is decoded and transformed by scikit-image, in two loader workers."""

import time
from itertools import islice

import numpy as np
import torch
from skimage import color, io, transform, util
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet18

from utils.annotations import Annotations

BATCH_SIZE = 16
WARMUP_STEPS = 3


class TutorialDataset(Dataset[tuple[np.ndarray, np.ndarray]]):
    def __init__(self, faces: Annotations) -> None:
        self.faces = faces

    def __len__(self) -> int:
        return len(self.faces)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image = io.imread(self.faces.directory / self.faces.files[index])
        left, top, width, height = self.faces.boxes[index].clip(0).astype(int)
        crop = image[top : top + height, left : left + width]
        gray_crop = transform.resize(
            color.rgb2gray(crop[..., :3]) if crop.ndim == 3 else util.img_as_float(crop), (224, 224)
        )
        augmentation = transform.EuclideanTransform(
            rotation=np.random.uniform(-0.26, 0.26), translation=np.random.uniform(-10, 10, 2)
        )
        gray_crop = transform.warp(gray_crop, augmentation.inverse) * np.random.uniform(0.7, 1.3) - 0.5
        points = augmentation((self.faces.points[index] - [left, top]) / [width, height] * 224) / 224
        return gray_crop[None].astype(np.float32), points.ravel().astype(np.float32)


def measure_images_per_second(faces: Annotations, device: torch.device, step_count: int = 15) -> float:
    network = resnet18(num_classes=136)
    network.conv1 = torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    optimizer = torch.optim.Adam(network.to(device).parameters())
    step_end_times = []
    loader = DataLoader(TutorialDataset(faces), BATCH_SIZE, shuffle=True, num_workers=2)
    for images, points in islice(loader, WARMUP_STEPS + step_count):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(network(images.to(device)), points.to(device))
        loss.backward()
        optimizer.step()
        loss.item()
        step_end_times.append(time.perf_counter())
    return BATCH_SIZE * step_count / (step_end_times[-1] - step_end_times[WARMUP_STEPS - 1])
