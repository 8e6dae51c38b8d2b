import pytest

from utils.runs.run import read_run


@pytest.mark.parametrize("flags", ["--epochs 6", "--epochs 10 --mtcnn"])
def test_trained_detector_reaches_80_percent_recall_and_loads_in_predict(
    run_script, get_trained_run, sample, cartoon_model, flags
):
    arguments = f"detector --pretrained false --batch 32 {flags}"
    directory = get_trained_run(arguments)
    result = read_run(directory).result
    assert result["found"] >= 0.8 * result["val_faces"] > 0
    assert result["false_detections"] <= 2
    assert (directory / "pnet").exists() == ("--mtcnn" in flags)
    run_script("train.py", *arguments.split(), "--data", sample, "--out", directory, "--export", "exported")
    image_path = sample / "wider/WIDER_val/images/01.jpg"
    assert "2 faces" in run_script("predict.py", image_path, "--detector", "exported", "--model", cartoon_model).out
