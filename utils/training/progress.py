"""The elapsed fraction of a training's budget, summed over restarts, and the order of the samples."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..config import Recipe
from ..data.batches import BatchSpec
from . import distributed

MIN_VALIDATION_COUNT = 4  # so that a short run also has a validation curve
MIN_VALIDATION_INTERVAL_FACES = 2000  # applies with --minutes, so that validation does not dominate short epochs
MAX_OVERHEAD_FRACTION = 0.15  # limits startup and finalization to this fraction of --minutes


@dataclass
class TrainingState:
    """The part of a checkpoint that is stored as JSON."""

    seconds: float = 0  # the time spent in the training loop
    faces: int = 0  # the count of processed faces; each epoch adds exactly the size of the training set
    losses: list[float] = field(default_factory=list)  # one for each step
    epochs: list[dict[str, float]] = field(default_factory=list)  # one row of metrics for each validation
    is_complete: bool = False
    startup_seconds: float = 0  # the time from the start of the first command to the training loop
    finalization_seconds: float = 0  # the latest estimate for the work after the loop


class TrainingProgress:
    """`fraction` goes from 0 to 1 as the recipe's minutes or epochs are used."""

    def __init__(self, recipe: Recipe, state: TrainingState, epoch_size: int) -> None:
        self.recipe = recipe
        self.state = state
        self.epoch_size = epoch_size
        self.start_time = time.monotonic() - state.seconds
        self.fraction = distributed.broadcast(self._measure_fraction())

    @property
    def epoch(self) -> float:
        return self.state.faces / self.epoch_size

    @property
    def is_validation_due(self) -> bool:
        validations = self.state.epochs
        if self.state.is_complete or len(validations) < int(self.fraction * MIN_VALIDATION_COUNT):
            return True
        last_validated_epoch = validations[-1]["epoch"] if validations else 0
        interval_faces = (self.epoch - last_validated_epoch) * self.epoch_size
        return self.epoch.is_integer() and (self.recipe.epochs > 0 or interval_faces >= MIN_VALIDATION_INTERVAL_FACES)

    def record_step(self) -> None:
        remaining_in_epoch = self.epoch_size - self.state.faces % self.epoch_size
        self.state.faces += min(self.recipe.batch * distributed.WORLD_SIZE, remaining_in_epoch)
        self.fraction = distributed.broadcast(self._measure_fraction())
        self.state.is_complete = self.fraction >= 1

    def _measure_fraction(self) -> float:
        state = self.state
        state.seconds = time.monotonic() - self.start_time
        if self.recipe.epochs:
            return state.faces / (self.recipe.epochs * self.epoch_size)
        if not state.faces:
            return 0
        budget_seconds = 60 * self.recipe.minutes
        overhead_seconds = state.startup_seconds + state.finalization_seconds
        return state.seconds / (budget_seconds - min(overhead_seconds, MAX_OVERHEAD_FRACTION * budget_seconds))


def sample_batches(progress: TrainingProgress) -> Iterator[BatchSpec]:
    """Yield the next batch until training is complete.

    A batch depends only on the seed and the number of faces seen, so a resumed run gets the same batches.
    """
    recipe = progress.recipe
    while not progress.state.is_complete:
        epoch, offset = divmod(progress.state.faces, progress.epoch_size)
        permutation = np.random.default_rng([recipe.seed, epoch]).permutation(progress.epoch_size)
        order_indices = offset + distributed.RANK * recipe.batch + np.arange(recipe.batch)
        rng = np.random.default_rng([recipe.seed, epoch, offset, distributed.RANK])
        # The first batch has the final input size, so that an out-of-memory error is raised at the first step.
        yield BatchSpec(permutation.take(order_indices, mode="wrap"), rng, progress.fraction or 1)
