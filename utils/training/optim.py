"""The optimizer and its learning rate schedule."""

from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from ..config import Recipe

ADAMW_BETAS = (0.9, 0.95)  # the default 0.999 averages over 1,000 steps, which is more than a short run has
INITIAL_LR_FACTOR = 0.02


def create_optimizer(model: nn.Module, recipe: Recipe) -> Optimizer:
    """Return a fused optimizer, which launches few kernels and skips an fp16 overflow without synchronizing."""
    parameters = {
        name.removeprefix("user_module."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    head = [parameters.pop(name) for name in list(parameters) if name.startswith("points.")]
    groups = [{"params": list(parameters.values()), "scale": 1}, {"params": head, "scale": recipe.head_lr_scale}]
    if recipe.optimizer == "adam":
        return Adam(groups, recipe.lr, weight_decay=recipe.weight_decay, fused=True)
    return AdamW(groups, recipe.lr, betas=ADAMW_BETAS, weight_decay=recipe.weight_decay, fused=True)


def get_lr_factor(recipe: Recipe, progress: float) -> float:
    """Return the fraction of the peak learning rate: linear warmup, then constant, then linear decay to zero."""
    warmup_factor = INITIAL_LR_FACTOR + progress / recipe.warmup if recipe.warmup else 1
    decay_factor = (1 - progress) / (1 - recipe.hold) if recipe.hold < 1 else 1
    return max(0, min(warmup_factor, 1, decay_factor))


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["scale"]
