"""No command overwrites a user's file without --overwrite, and each can replace its own output."""

import shutil
from pathlib import Path

import pytest

USER_CONTENT = b"name,mark\nAda,17\n"
COMMANDS = [  # a command, and the name of a file that it writes into results/
    ("predict.py a.jpg --model realtime --out results/a.csv", "a.csv"),
    ("predict.py a.jpg --model realtime --out results/labels.xml", "labels.xml"),
    ("predict.py a.jpg --model realtime --out results/a.json --draw results", "a_points.jpg"),
    ("predict.py a.gif --model realtime --out results/a.csv --draw results", "a_points.mp4"),
    ("submit.py --out results/submission.csv", "submission.csv"),
    ("grade.py submission.csv --labels {sample}/ibug/test_labels.xml --out results/grades.csv", "grades.csv"),
    ("morph.py average a.jpg --model realtime --size 32 --out results/mean.png", "mean.png"),
    ("morph.py video a.jpg b.jpg --model realtime --size 32 --frames 1 --out results/morph.mp4", "morph.mp4"),
    ("report.py {run} --out results", "index.html"),
    ("train.py part1 --epochs 1 --data {sample} --out {run} --export results/a.onnx", "a.onnx"),
]
EXPORT_COMMAND = "train.py part1 --epochs 1 --data {sample} --out {run} --export results"


@pytest.fixture
def get_arguments(root, astronaut, sample, get_trained_run):
    """Write the inputs of COMMANDS. get_arguments(command) substitutes {sample} and {run}, and splits `command`."""
    image = astronaut.crop((120, 20, 330, 220))
    image.save("a.jpg")
    image.save("b.jpg")
    image.save("a.gif", save_all=True, append_images=[image.rotate(2)])
    for file_name in ("predictions.csv", "submission.csv"):
        shutil.copy(root / "tests/released/outputs" / file_name, file_name)

    def format_arguments(command):
        run_directory = get_trained_run("part1 --epochs 1") if "{run}" in command else None
        return [argument.format(sample=sample, run=run_directory) for argument in command.split()]

    return format_arguments


def write_user_file(file_name):
    path = Path("results", file_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(USER_CONTENT)
    return path


def read_output_files():
    return {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "file_name"), COMMANDS)
def test_command_replaces_only_its_unmodified_output(run_script, run_failing_script, get_arguments, command, file_name):
    arguments = get_arguments(command)
    output_path = write_user_file(file_name)
    assert f"{output_path} is not listed as an output" in run_failing_script(*arguments)
    assert read_output_files() == {output_path: USER_CONTENT}

    run_script(*arguments, "--overwrite")
    assert output_path.read_bytes() != USER_CONTENT

    Path("results").rename("moved")
    shutil.copytree("moved", "results", copy_function=shutil.copyfile)
    run_script(*arguments)

    output_path.write_bytes(output_path.read_bytes()[:-1] + b"!")
    edited_files = read_output_files()
    assert f"{output_path} was changed since" in run_failing_script(*arguments)
    assert read_output_files() == edited_files


@pytest.mark.parametrize("command", [command for command, _ in COMMANDS] + [EXPORT_COMMAND])
def test_unwritable_output_is_rejected_before_any_write(run_failing_script, get_arguments, command, monkeypatch):
    arguments = get_arguments(command)
    monkeypatch.setattr("utils.io.files.make_temporary_path", lambda path: pytest.fail(f"{path} was opened"))
    Path("results").write_bytes(USER_CONTENT)
    assert "results is not a directory" in run_failing_script(*arguments)


def test_export_to_a_directory_replaces_only_an_unmodified_export(run_script, run_failing_script, get_arguments):
    arguments = get_arguments(EXPORT_COMMAND)
    weights_path = write_user_file("weights.safetensors")
    assert run_failing_script(*arguments).startswith("error: results")
    assert read_output_files() == {weights_path: USER_CONTENT}

    weights_path.unlink()
    run_script(*arguments)
    run_script(*arguments)
    weights_path.write_bytes(USER_CONTENT)
    assert f"{weights_path} was changed since" in run_failing_script(*arguments)
    assert weights_path.read_bytes() == USER_CONTENT


def test_users_square_png_is_not_replaced(run_failing_script, get_arguments, astronaut):
    astronaut.save("user.png", compress_level=1)  # same encoder settings and aspect ratio as `morph.py average`
    content = Path("user.png").read_bytes()
    assert "user.png" in run_failing_script(*get_arguments("morph.py average a.jpg --model realtime --out user.png"))
    assert Path("user.png").read_bytes() == content


def test_edited_report_figure_is_not_replaced(run_script, run_failing_script, get_arguments):
    arguments = get_arguments("report.py {run} --out results")
    run_script(*arguments)
    figure_path = max(Path("results/figures").glob("[!.]*"))
    figure_path.write_bytes(USER_CONTENT)
    assert f"{figure_path} was changed since" in run_failing_script(*arguments)
    assert figure_path.read_bytes() == USER_CONTENT


@pytest.mark.parametrize("file_name", ["cache.json", "crops.npy", "table.npz"])
def test_data_prep_keeps_a_users_file_with_the_name_of_a_cache_file(run_script, run_failing_script, sample, file_name):
    arguments = ["data_prep.py", "ibug", sample / "ibug/test_labels.xml", "--out", "results"]
    path = write_user_file(file_name)
    assert str(path) in run_failing_script(*arguments)
    assert read_output_files() == {path: USER_CONTENT}
    run_script(*arguments, "--overwrite")
    assert path.read_bytes() != USER_CONTENT


def test_sample_does_not_replace_the_users_labels(run_failing_script):
    path = write_user_file("ibug/test.xml")
    assert f"{path} is not listed" in run_failing_script("data_prep.py", "sample", "--out", "results")
    assert path.read_bytes() == USER_CONTENT


def test_symlink_to_a_users_image_is_rejected_as_an_output(run_failing_script, get_arguments):
    Path("link.csv").symlink_to("b.jpg")
    content = Path("b.jpg").read_bytes()
    message = run_failing_script(*get_arguments("predict.py a.jpg --model realtime --out link.csv"))
    assert "link.csv is not listed" in message
    assert Path("b.jpg").read_bytes() == content


def test_overwrite_does_not_replace_an_input(run_failing_script, get_arguments):
    content = Path("predictions.csv").read_bytes()
    assert "is an input" in run_failing_script(*get_arguments("submit.py --out predictions.csv --overwrite"))
    assert Path("predictions.csv").read_bytes() == content
