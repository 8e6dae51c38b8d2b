import threading
from pathlib import Path

import pytest
import torch

from utils.training.checkpoint import Checkpoint, Checkpointer, CheckpointFiles
from utils.training.progress import TrainingState


def create_training_objects(loss_scale=1024):
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.Adam(model.parameters()), torch.GradScaler("cpu", loss_scale)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + bytes([data[-1] ^ 1])],
)
def test_corrupt_checkpoint_falls_back_to_previous_and_is_overwritten_next(corrupt_bytes):
    files = CheckpointFiles(Path())
    for sequence_number in (1, 2, 3):
        files.write(Checkpoint({"sequence_number": sequence_number}, {"weight": torch.full((9,), sequence_number)}))
    previous_content = Path("state-0.bin").read_bytes()
    Path("state-1.bin").write_bytes(corrupt_bytes(Path("state-1.bin").read_bytes()))

    reopened_files = CheckpointFiles(Path())
    metadata, tensors = reopened_files.read()
    assert metadata == {"sequence_number": 2}
    assert tensors["weight"].tolist() == [2] * 9
    reopened_files.write(Checkpoint({"sequence_number": 4}, tensors))
    assert Path("state-0.bin").read_bytes() == previous_content
    assert CheckpointFiles(Path()).read().metadata == {"sequence_number": 4}


def test_two_corrupt_checkpoints_print_warning(capsys):
    for name in ("state-0.bin", "state-1.bin"):
        Path(name).write_bytes(b"x" * 99)
    assert not Checkpointer(Path()).is_resuming
    assert "corrupt, so training starts again" in capsys.readouterr().err


def test_save_returns_before_write_and_stores_snapshot(monkeypatch):
    write_allowed_event = threading.Event()
    original_write = CheckpointFiles.write
    monkeypatch.setattr(CheckpointFiles, "write", lambda *args: write_allowed_event.wait(30) and original_write(*args))
    model, optimizer, scaler = create_training_objects()
    checkpointer = Checkpointer(Path())
    with checkpointer, torch.no_grad():
        model.weight.fill_(1)
        checkpointer.save(model, optimizer, scaler, TrainingState())
        model.weight.fill_(2)
        assert not list(Path().glob("state*"))
        write_allowed_event.set()
    assert CheckpointFiles(Path()).read().tensors["network/weight"].item() == 1


def test_restore_sets_loss_scale_and_random_state():
    checkpointer = Checkpointer(Path())
    with checkpointer:
        checkpointer.save(*create_training_objects(loss_scale=64), TrainingState())
    expected_values = torch.rand(3)
    model, optimizer, scaler = create_training_objects()
    Checkpointer(Path()).restore(model, optimizer, scaler)
    assert scaler.get_scale() == 64
    assert torch.equal(torch.rand(3), expected_values)
