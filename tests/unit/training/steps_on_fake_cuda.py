"""Run two steps of each recipe on a simulated T4. Usage: steps_on_fake_cuda.py SAMPLE RECIPE...

Autograd cannot start without a GPU, so the gradients are zeros. count_step_cost covers the backward pass.
"""

import gc
import os
import sys
from pathlib import Path

import torch

from benchmarks.steps import create_workload, run_steps, use_fake_tensors
from utils.data.loading import read_training_set
from utils.recipes import RECIPES
from utils.runs.device import Hardware

T4 = Hardware(torch.device("cuda:0"), torch.float16)
AUGMENTATION_OVERRIDES = dict.fromkeys(["shade", "occlude", "paste", "blur", "speckle"], 0.9)


def print_step_devices(sample, recipe_name):
    cache = read_training_set([sample], RECIPES[recipe_name])
    workload = create_workload(
        recipe_name, cache, T4, profile=0.5 * (cache.scheme.count == 68), **AUGMENTATION_OVERRIDES
    )
    tensors = {}
    convolution = next(layer for layer in workload.network.modules() if isinstance(layer, torch.nn.Conv2d))
    convolution.register_forward_hook(lambda _, inputs, output: tensors.update(images=inputs[0], features=output))

    def set_zero_gradients(loss):
        tensors["loss"] = loss
        for weight in workload.network.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None

    torch.Tensor.backward = set_zero_gradients
    with use_fake_tensors():
        run_steps(workload, lambda step: step < 2)
    (device,) = {workload.task.batches.crops.device, tensors["images"].device, tensors["loss"].device}
    dtype_text = f"features in {tensors['features'].dtype}; loss in {tensors['loss'].dtype}"
    print(f"crops, images and loss on {device}; {dtype_text}")


gc.disable()  # freeing the graph of a fake CUDA tensor calls the driver
torch.Tensor.pin_memory = lambda tensor: tensor
torch.cuda.mem_get_info = lambda _: (15e9, 15e9)
torch.cuda.amp.common.amp_definitely_not_available = lambda: False
for recipe_name in sys.argv[2:]:
    print_step_devices(Path(sys.argv[1]), recipe_name)
sys.stdout.flush()
os._exit(0)
