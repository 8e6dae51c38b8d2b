"""The CUDA branch of the real loop, on fake tensors, which raise on mixed devices and on a device-to-host read."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from benchmarks.steps import count_step_cost, create_workload, run_steps
from utils.data.loading import read_training_set
from utils.errors import UserError
from utils.recipes import RECIPES
from utils.runs.device import CPU, Hardware, select_hardware

FP16_CPU = Hardware(CPU.device, torch.float16)


def create_fp16_workload(recipe_name, sample, **overrides):
    return create_workload(recipe_name, read_training_set([sample], RECIPES[recipe_name]), FP16_CPU, **overrides)


def test_fp16_step_stays_on_gpu_without_synchronizing(start_script, sample, root, monkeypatch):
    """This runs in its own process, since fake CUDA tensors change torch's state permanently."""
    monkeypatch.setenv("PYTHONPATH", str(root))
    recipe_names = ["kaggle-gpu", "part4", "emtcnn", "part2"]
    output = start_script("tests/unit/training/steps_on_fake_cuda.py", sample, *recipe_names).communicate()[0]
    expected_line = "crops, images and loss on cuda:0; features in torch.float16; loss in torch.float32"
    assert output.count(expected_line) == len(recipe_names), output


def test_kaggle_gpu_has_half_a_gflop_per_operation_and_fits_t4_memory(sample):
    recipe = RECIPES["kaggle-gpu"]
    start_size_cost = count_step_cost(create_fp16_workload("kaggle-gpu", sample, size=recipe.start_size))
    final_size_cost = count_step_cost(create_fp16_workload("kaggle-gpu", sample, size=recipe.size))
    assert start_size_cost.gflop / start_size_cost.operation_count >= 0.5
    assert 1 < final_size_cost.peak_gb < 12
    assert len({recipe.get_crop_size(percent / 100) for percent in range(101)}) == 3


def test_fp16_overflow_halves_loss_scale_and_training_continues(sample, monkeypatch):
    workload = create_fp16_workload("realtime", sample, size=32, batch=2, width=4, warmup=0.0)
    scaler = FP16_CPU.create_grad_scaler()
    losses = []

    def compute_loss_with_overflow(outputs, targets, compute_loss=workload.task.compute_loss):
        losses.append(compute_loss(outputs, targets))
        return losses[-1] * (1e12 if len(losses) == 2 else 1)

    monkeypatch.setattr(workload.task, "compute_loss", compute_loss_with_overflow)
    monkeypatch.setattr(Hardware, "create_grad_scaler", lambda _: scaler)
    run_steps(workload, lambda step: step < 6)
    assert scaler.get_scale() == 512
    assert torch.stack(losses).isfinite().all()


def select_mock_gpu(gpu_name, has_bf16=False, has_kernels=True):
    error = None if has_kernels else RuntimeError("CUDA error: no kernel image is available")
    mock_ones = Mock(return_value=SimpleNamespace(item=lambda: 1), side_effect=error)
    return_values = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": gpu_name,
        "is_bf16_supported": has_bf16,
    }
    mocks = {function: Mock(return_value=result) for function, result in return_values.items()}
    with patch.multiple(torch.cuda, set_device=Mock(), **mocks), patch.object(torch, "ones", mock_ones):
        return select_hardware("cuda")


@pytest.mark.parametrize(
    ("gpu_name", "has_bf16", "expected_dtype"),
    [("Tesla T4", False, torch.float16), ("NVIDIA A100", True, torch.bfloat16), ("GTX 1660", False, torch.float32)],
)
def test_select_hardware_uses_supported_precision(gpu_name, has_bf16, expected_dtype):
    assert select_mock_gpu(gpu_name, has_bf16).dtype == expected_dtype


def test_gpu_without_kernels_is_rejected():
    with pytest.raises(UserError, match="cannot compute on the Tesla T4"):
        select_mock_gpu("Tesla T4", has_kernels=False)


def test_mps_does_not_use_channels_last():
    assert Hardware(torch.device("mps"), torch.float32).memory_format == torch.contiguous_format
