"""A user's own network and loss, through train.py, train_model() and save_run()."""

import shutil
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import facepoints
from utils.runs.run import read_run
from utils.training.progress import TrainingProgress

TUTORIAL_SOURCE = """
import torch.nn as nn
import torch.nn.functional as F


class NoseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 4, 5)
        self.conv2 = nn.Conv2d(4, 4, 3)
        self.fc1 = nn.Linear(4 * 13 * 18, 16)
        self.fc2 = nn.Linear(16, 2)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = x.view(-1, 4 * 13 * 18)
        x = F.dropout(F.relu(self.fc1(x)), 0.2, self.training)
        return self.fc2(x)


def huber(prediction, target):
    return F.huber_loss(prediction, target, delta=0.1)
"""
RUN_DIRECTORY = Path("runs/part1-NoseNet-epochs1-huber")


class FaceNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 4, 4)
        self.fc = nn.Linear(4 * 8 * 8, 136)

    def forward(self, x):
        return self.fc(functional.relu(self.conv(x)).view(len(x), -1))


@pytest.fixture
def command(sample):
    Path("nets.py").write_text(TUTORIAL_SOURCE)
    return ["train.py", "part1", "--network=nets.py:NoseNet", "--loss=nets.py:huber", "--epochs=1", "--data", sample]


@pytest.fixture
def train_part3(sample):
    return lambda network, **options: facepoints.train_model(
        "part3", network=network, data=sample, **{"size": 32, "epochs": 1, "batch": 60} | options
    )


def predict_points(run_script, sample, model_directory):
    run_script("predict.py", sample / "ibug/test.xml", "--model", model_directory)
    return pd.read_csv("predictions.csv").loc[:, "x0":].to_numpy()


def test_run_predicts_exports_and_reports_after_source_is_deleted(run_script, sample, command):
    run_script(*command)
    expected_predictions = predict_points(run_script, sample, RUN_DIRECTORY)
    namespace = {}
    exec(TUTORIAL_SOURCE, namespace)
    network = namespace["NoseNet"]().eval()
    network.load_state_dict(load_file(RUN_DIRECTORY / "weights.safetensors"))
    Path("nets.py").unlink()

    run_script(*command, "--export", "exported")
    run_script(*command, "--export", "nose.onnx")
    assert predict_points(run_script, sample, RUN_DIRECTORY) == pytest.approx(expected_predictions)
    assert predict_points(run_script, sample, "exported") == pytest.approx(expected_predictions)
    gray_crops = np.random.default_rng(0).integers(0, 256, (5, 60, 80, 1), np.uint8)
    (points,) = onnxruntime.InferenceSession("nose.onnx").run(None, {"crops": gray_crops.repeat(3, axis=3)})
    expected_points = network(torch.tensor(gray_crops).reshape(5, 1, 60, 80) / 255 - 0.5).detach().numpy()
    assert points.reshape(5, 2) == pytest.approx(expected_points, abs=1e-4)
    run_script("report.py", RUN_DIRECTORY)
    assert "conv2" in Path("report/index.html").read_text()


def test_finished_run_is_quantized_without_its_source(run_script, command):
    run_script(*command)
    expected_mae = read_run(RUN_DIRECTORY).result["mae_px"]
    Path("nets.py").unlink()
    run_script(*command, "--int8")
    assert b"QuantizeLinear" in (RUN_DIRECTORY / "model.onnx").read_bytes()
    assert read_run(RUN_DIRECTORY).result["mae_px"] == pytest.approx(expected_mae, rel=0.2)


@pytest.mark.parametrize(
    ("old_source", "new_source"), [("F.relu", "F.gelu"), ("0.2", "0.3"), ("delta=0.1", "delta=0.2")]
)
def test_edit_starts_new_run_and_reverting_it_selects_old_run(run_script, command, old_source, new_source):
    run_script(*command)
    expected_weights = (RUN_DIRECTORY / "weights.safetensors").read_bytes()
    Path("nets.py").write_text(TUTORIAL_SOURCE.replace(old_source, new_source))
    assert f"The new run is {RUN_DIRECTORY}-2" in run_script(*command).out
    assert f"{RUN_DIRECTORY}-2 is already finished" in run_script(*command).out
    Path("nets.py").write_text(f"# A comment.{TUTORIAL_SOURCE}\n\nclass UnusedNet(nn.Module): ...\n")
    assert f"{RUN_DIRECTORY} is already finished" in run_script(*command).out
    assert (RUN_DIRECTORY / "weights.safetensors").read_bytes() == expected_weights


def test_dropout_resumes_to_identical_weights(run_script, run_failing_script, sample, command, monkeypatch):
    record_step = TrainingProgress.record_step

    def record_step_then_interrupt(progress):
        record_step(progress)
        if progress.state.faces == 40:
            signal.raise_signal(signal.SIGINT)

    run_script(*command, "--seed=1", "--out=uninterrupted")
    monkeypatch.setattr(TrainingProgress, "record_step", record_step_then_interrupt)
    with monkeypatch.context() as patch:
        patch.setattr("sys.exit", lambda _: None)
        assert "Interrupted" in run_script(*command, "--seed=1", "--out=resumed").err
    assert "Pass it with --network" in run_failing_script("train.py", "part1", "--data", sample, "--out=resumed")
    assert "Resuming" in run_script(*command, "--out=resumed").out
    assert Path("resumed/weights.safetensors").read_bytes() == Path("uninterrupted/weights.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("old_source", "new_source", "message_parts"),
    [
        ("Linear(16, 2)", "Linear(16, 116)", ["(3, 2)", "(3, 1, 2)", "returned the shape (3, 116)"]),
        ("return self.fc2(x)", "self.fc2(x)", ["returned NoneType"]),
        ("__init__(self)", "__init__(self, width)", ["without arguments", "width"]),
        (", self.training", "", ["training=self.training"]),
        ("class NoseNet", "class Net", ["does not define NoseNet", "Net, huber"]),
    ],
)
def test_invalid_network_reports_one_error(run_failing_script, command, old_source, new_source, message_parts):
    Path("nets.py").write_text(TUTORIAL_SOURCE.replace(old_source, new_source))
    message = run_failing_script(*command)
    assert [part for part in message_parts if part not in message] == []
    assert not list(Path().rglob("settings.json"))


def test_exception_in_forward_keeps_traceback_and_names_input_shape(run_script, command):
    with pytest.raises(RuntimeError, match=r"images of shape \(3, 1, 48, 64\)"):
        run_script(*command, "--size=64")


def test_class_without_source_file_trains_and_redefinition_starts_new_run(sample, capsys):
    directories = []
    for source in (TUTORIAL_SOURCE, TUTORIAL_SOURCE, TUTORIAL_SOURCE.replace("0.2", "0.5")):
        namespace = {"__name__": "__main__"}
        exec(source, namespace)
        options = {"network": namespace["NoseNet"], "loss": nn.SmoothL1Loss(), "epochs": 1, "verbose": False}
        directories.append(facepoints.train_model("part1", data=sample, **options).directory.name)
    directory_name = "part1-NoseNet-epochs1-SmoothL1Loss"
    assert directories == [directory_name, directory_name, f"{directory_name}-2"]
    assert capsys.readouterr().out == ""


def test_loss_with_different_parameter_starts_new_run(train_part3):
    runs = [train_part3(FaceNet, loss=nn.SmoothL1Loss(beta=beta)) for beta in (1, 0.01, 1)]
    assert runs[0].directory == runs[2].directory != runs[1].directory


def test_torchvision_instance_receives_trained_weights_and_writes_submission(run_script, sample, train_part3):
    model = torchvision.models.resnet18()
    model.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    model.fc = nn.Linear(512, 136)
    initial_bias = model.fc.bias.detach().clone()
    run = train_part3(model)
    assert not torch.equal(model.fc.bias, initial_bias)
    assert torch.equal(model.fc.bias, load_file(run.directory / "weights.safetensors")["fc.bias"])
    run_script("predict.py", sample / "ibug/test.xml")
    run_script("submit.py")
    assert len(pd.read_csv("submission.csv")) == 40 * 136


def test_instance_with_different_initial_weights_starts_new_run(train_part3):
    assert train_part3(FaceNet()).directory != train_part3(FaceNet()).directory


@pytest.mark.parametrize(
    "make_layers",
    [
        lambda: [nn.Conv2d(1, 68, 5, 2)],
        lambda: [nn.Conv2d(1, 68, 5, 2), nn.Sigmoid()],
        lambda: [
            nn.Conv2d(1, 4, 5, 2),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.LazyLinear(136),
            nn.Unflatten(1, (68, 2)),
        ],
    ],
    ids=["logits", "weights", "points"],
)
def test_output_format_trains_and_graph_reproduces_validation_error(run_script, sample, train_part3, make_layers):
    run = train_part3(lambda: nn.Sequential(*make_layers()), lr=0.02, epochs=2, seed=0)
    losses = pd.read_csv(run.directory / "steps.csv")["train_loss"]
    assert losses.iloc[-1] < losses.iloc[0]
    shutil.copytree(run.directory, "copy")
    Path("copy/examples.npz").unlink()
    run_script("train.py", "part3", "--data", sample, "--out", "copy")  # validates the graph
    assert read_run(Path("copy")).result["mae_px"] == pytest.approx(run.result["mae_px"], abs=0.01)


def test_invalid_python_arguments_are_rejected(train_part3):
    for options, message in [
        ({"optimizer": "sgd"}, "one of adam, adamw"),
        ({"epochs": 2.5}, "must be of type int"),
        ({"learning_rate": 0.1}, "not a setting"),
    ]:
        with pytest.raises(facepoints.UserError, match=message):
            train_part3(FaceNet, **options)


def test_save_run_after_user_loop_supports_prediction_and_report(run_script, sample):
    settings = {"recipe": "part3", "size": 32}
    torch.manual_seed(0)
    model = FaceNet()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    step_losses = []
    for _ in range(2):
        for images, points in DataLoader(facepoints.FaceDataset(sample, **settings), 30):
            step_losses.append(functional.mse_loss(model(images), points.flatten(1)))
            optimizer.zero_grad()
            step_losses[-1].backward()
            optimizer.step()
    run = facepoints.save_run(model, train_losses=step_losses, val_losses=[0.5, 0.25], data=sample, lr=0.01, **settings)

    epochs = pd.read_csv(run.directory / "epochs.csv")
    assert epochs["val_loss"].tolist() == [0.5, 0.25]
    assert epochs["train_loss"].tolist() == pytest.approx(torch.stack(step_losses).view(2, 12).mean(1).tolist())
    assert read_run(run.directory).other_settings == {"lr": 0.01}
    assert model.training

    test_set = facepoints.FaceDataset(sample / "ibug/test.xml", "test", **settings)
    images, _ = next(iter(DataLoader(test_set, len(test_set))))
    run_script("predict.py", sample / "ibug/test.xml", "--model", run.directory)
    run_script("submit.py")
    submitted_points = pd.read_csv("submission.csv")["Predicted"].to_numpy().reshape(40, 68, 2)
    assert np.median(abs(submitted_points - test_set.to_pixels(model(images))).max((1, 2))) < 0.05
    run_script("report.py", run.directory)
    assert facepoints.save_run(model, data=sample, **settings).directory.name == "part3-FaceNet-2"
    with pytest.raises(facepoints.UserError, match="not empty"):
        facepoints.save_run(model, data=sample, out=run.directory, **settings)


@pytest.mark.parametrize("convert_to_output", [torch.log, lambda weights: weights - 1e-3], ids=["logits", "weights"])
def test_save_run_decodes_heat_maps_as_they_were_trained(sample, convert_to_output):
    mean_shape = torch.stack([points for _, points in facepoints.FaceDataset(sample, augment=False, size=32)]).mean(0)
    cell_centers = torch.stack(torch.meshgrid(*[(torch.arange(32) + 0.5) / 32] * 2, indexing="xy"), -1)
    gaussians = torch.exp(-(cell_centers - mean_shape[:, None, None]).square().sum(-1) / 0.002) + 1e-20

    class ConstantMaps(nn.Module):
        def __init__(self):
            super().__init__()
            self.maps = nn.Parameter(convert_to_output(gaussians))

        def forward(self, x):
            return self.maps + 0 * x

    result = facepoints.save_run(ConstantMaps(), "part3", data=sample, size=32).result
    assert result["mae_px"] == pytest.approx(result["mean_shape_mae_px"], rel=0.05)


def test_save_run_groups_step_losses_by_epochs_without_val_losses(sample):
    model = nn.Sequential(nn.Flatten(), nn.Linear(60 * 80, 2))
    run = facepoints.save_run(model, "part1", train_losses=[4, 3, 2, 1], epochs=2, data=sample)
    assert pd.read_csv(run.directory / "epochs.csv")["train_loss"].tolist() == [3.5, 1.5]


def test_int8_is_skipped_for_a_network_with_one_convolution(train_part3, capsys):
    run = train_part3(FaceNet, int8=True)
    assert "--int8 requires at least 2 convolutions, got 1" in capsys.readouterr().err
    assert run.is_finished
    assert not (run.directory / "model.onnx").exists()
