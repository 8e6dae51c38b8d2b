import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import lxml.html
import numpy as np
import pytest
from PIL import Image
from torch import nn
from torch.optim import Adam

from utils.training.api import save_run, train_model

PART1 = "part1 --epochs 1 --batch 32 --compare --seeds 2"
PART2 = "part2 --epochs 1"
PART4 = "part4 --pretrained false --size 48 --start-size 0 --epochs 1"
NOTES = "## Part 1\n\n### Good and bad predictions\n\nIt *fails* on side light.\n"


@pytest.fixture(scope="module")
def report(tmp_path_factory, run_script, get_trained_run, cartoon_model, sample, astronaut):
    directory = tmp_path_factory.mktemp("report")
    (directory / "notes.md").write_text(NOTES)
    photo_paths = [directory / name for name in ("<b>me.jpg", "boxed.jpg", "blank.jpg")]
    astronaut.save(photo_paths[0])
    for path in photo_paths[1:]:
        Image.new("RGB", (300, 200), "blue").save(path)
    runs = [get_trained_run(PART4), cartoon_model, get_trained_run(PART2), get_trained_run(PART1)]
    options = ["--test", sample / "ibug/test.xml", "--photos", *photo_paths, "--box", "boxed.jpg=100,50,90,90"]
    options += ["--kaggle-score", 7.25, "--part4-score", 6.5, "--author", "Ada <i>", "--notes", directory / "notes.md"]
    stdout = run_script("report.py", *runs, *options, "--out", directory)[0]
    return SimpleNamespace(directory=directory, page=read_page(directory), stdout=stdout)


def read_page(directory=Path("report")):
    return lxml.html.parse(directory / "index.html").getroot()


def get_table_rows(page, part, block_key):
    rows = page.xpath(f"//*[@id='part{part}']/article[@class='{block_key}']//tr[td]")
    return [[cell.text_content() for cell in row] for row in rows]


def get_checked_items(stdout, part):
    items = re.search(rf"^Part {part}\b.*\n((?:  .*\n)*)", stdout, re.MULTILINE)[1]
    return re.findall(r"\[x\] (.*)", items)


def copy_run(source_directory, run_name, recipe_overrides=(), **result_overrides):
    """Copy a run to runs/`run_name`, and apply `recipe_overrides` and `result_overrides`."""
    directory = shutil.copytree(source_directory, Path("runs", run_name))
    settings = json.loads((directory / "settings.json").read_text())
    (directory / "settings.json").write_text(
        json.dumps(settings | {"recipe": settings["recipe"] | dict(recipe_overrides)})
    )
    (directory / "result.json").write_text(
        json.dumps(json.loads((directory / "result.json").read_text()) | result_overrides)
    )
    return directory


def test_parts_are_in_order_and_name_their_data_set_and_kaggle_score(report):
    assert report.page.xpath("//nav/a/text()") == ["Overview", "Part 1", "Part 2", "Part 3", "Part 4"]
    assert report.page.xpath("//*[@class='author']/text()") == ["Ada <i>"]
    texts = [section.text_content() for section in report.page.xpath("//section")]
    assert "normalized mean error" in texts[0]
    assert [re.search("IMM|iBUG", text)[0] for text in texts[1:]] == ["IMM", "IMM", "iBUG", "iBUG"]
    assert [re.findall(r"Kaggle submission has an MAE of (\S+)", text) for text in texts[3:]] == [["7.25"], ["6.5"]]


def test_checklist_is_printed_and_is_not_in_the_page(report):
    assert get_checked_items(report.stdout, 1)[3:] == [
        "varied learning rate", "varied number of layers", "varied kernel size", "anti-aliased pooling (extra credit)",
        'explanation "Good and bad predictions"',
    ]  # fmt: skip
    assert "24 of 28 results and 1 of 8 written explanations" in report.stdout  # part 2 has no variants
    assert "train.py" not in report.page.xpath("string(//body)")


def test_page_is_self_contained_and_each_figure_is_also_a_file(report):
    sources = report.page.xpath("//@src")
    assert all(source.startswith("data:") for source in sources)
    assert len(sources) == len(list((report.directory / "figures").glob("[!.]*"))) > 40


def test_explanation_follows_its_figure_and_the_notes_are_unchanged(report):
    emphasized_texts = report.page.xpath("//*[@id='part1']/*[@class='examples']/figure/following-sibling::*//em/text()")
    assert emphasized_texts == ["fails"]
    assert (report.directory / "notes.md").read_text() == NOTES


def test_photo_figure_includes_input_boxes_and_photos_without_detections(report):
    caption = report.page.xpath("string(//*[@id='part3']/*[@class='photos']//figcaption)")
    assert caption == "1: <b>me.jpg (detected); 2: boxed.jpg (box given); 3: blank.jpg (no face detected)."
    montage = Image.open(report.directory / "figures/part3-photos-1.jpg")
    assert montage.getpixel((5 * montage.width // 8, montage.height // 2)) == pytest.approx((0, 0, 255), abs=5)


def test_box_for_an_unknown_photo_is_rejected(run_failing_script, cartoon_model, astronaut):
    astronaut.save("me.jpg")
    message = run_failing_script("report.py", cartoon_model, "--photos", "me.jpg", "--box", "you.jpg=1,2,30,40")
    assert "--box you.jpg matches 0" in message
    assert "--box applies to --photos" in run_failing_script("report.py", cartoon_model, "--box", "me.jpg=1,2,30,40")


def test_comparison_has_one_row_per_ablation_across_seeds(report):
    rows = get_table_rows(report.page, 1, "comparison")
    expected_changes = {"the run above", "lr 0.0001", "lr 0.01", "kernel 3", "kernel 7", "extra layer", "antialias"}
    assert sorted(row[1] for row in rows) == sorted(expected_changes)
    assert all(row[4].endswith("(2 seeds)") for row in rows)


def test_filters_are_compared_with_their_initial_values(report, get_trained_run):
    directory = get_trained_run(PART2)
    initial_filters = np.load(directory / "initial_filters.npz")["filters"].ravel()
    trained_filters = np.load(directory / "network_summary.npz")["filters"].ravel()
    captions = report.page.xpath("string(//*[@id='part2']/*[@class='filters'])")
    assert (
        f"change is {np.sqrt(((trained_filters - initial_filters) ** 2).sum() / (initial_filters**2).sum()):.1%}"
        in captions
    )


def test_part4_states_the_heatmap_size(report):
    assert "12 × 12 cells" in report.page.xpath("string(//*[@id='part4']/*[@class='heatmaps']/p)")


def test_frozen_filters_are_not_described_as_trained(run_script, get_trained_run):
    path = copy_run(get_trained_run(PART2), "frozen") / "network_summary.npz"
    summary = dict(np.load(path))
    np.savez(path, **summary | {"is_frozen": True, "initial_filters": summary["filters"]})
    run_script("report.py")
    text = read_page().xpath("string(//*[@class='filters'])")
    assert "which this run did not train" in text
    assert "What training changed" not in text


def test_varied_learning_rate_satisfies_only_its_checklist_item(run_script, get_trained_run):
    source_directory = get_trained_run(PART2)
    copy_run(source_directory, "a", mae_px=10)
    copy_run(source_directory, "b", {"lr": 0.05, "seed": 7}, mae_px=8)
    stdout = run_script("report.py")[0]
    ablation_items = [item for item in get_checked_items(stdout, 2) if "varied" in item or "pool" in item]
    assert ablation_items == ["varied learning rate"]
    rows = get_table_rows(read_page(), 2, "comparison")
    assert [row[:2] + row[4:] for row in rows] == [
        ["1. b", "the run above", "8.00", ""],
        ["2. a", "lr 0.001", "10.00", "+25%"],
    ]
    headings = re.findall("^#+ (.*)", Path("notes.md").read_text(), re.MULTILINE)
    assert headings[:3] == ["Overview", "Part 1", "Good and bad predictions"]


def test_run_that_trained_on_all_faces_has_no_score(run_script, get_trained_run):
    source_directory = get_trained_run(PART2)
    copy_run(source_directory, "a", mae_px=9)
    copy_run(source_directory, "b", {"lr": 0.05}, mae_px=7)
    copy_run(source_directory, "c", {"all_data": True}, mae_px=1.234)
    (copy_run(source_directory, "d") / "result.json").unlink()
    stdout, stderr, _ = run_script("report.py", "--table")
    rows = [re.split(" {2,}", line) for line in stdout.splitlines()[1:4]]
    assert [(row[0], row[5]) for row in rows] == [("b", "7.000"), ("a", "9.000"), ("c", "all data")]
    assert (rows[0][7:], rows[1][7:]) == (["lr 0.05"], [])
    assert "runs/d has not finished" in stderr
    assert not Path("report").exists()

    run_script("report.py", "runs/c", "--others", "runs/a", "runs/b")
    page = read_page()
    assert [row[4] for row in get_table_rows(page, 2, "comparison")] == ["none held out", "7.00", "9.00"]
    assert "1.23" not in page.xpath("string(//body)")
    assert not page.xpath("//article[@class='errors']")


@pytest.mark.parametrize(
    ("file_name", "expected_figures"),
    [("examples.npz", {"loss.svg"}), ("epochs.csv", {"samples.jpg"}), ("steps.csv", {"loss.svg", "samples.jpg"})],
)
@pytest.mark.parametrize("size_fraction", [0, 0.9])
def test_truncated_file_omits_only_its_figures(run_script, get_trained_run, file_name, expected_figures, size_fraction):
    path = copy_run(get_trained_run(PART2), "run") / file_name
    os.truncate(path, int(size_fraction * path.stat().st_size))
    assert f"{file_name} is missing or truncated" in run_script("report.py")[1]
    figures = {name for name in ("loss.svg", "samples.jpg") if Path(f"report/figures/part2-{name}").exists()}
    assert figures == expected_figures
    assert len(get_table_rows(read_page(), 2, "architecture")) == 9  # input, 5 convolutions, 2 linear layers, total


def test_edited_and_deleted_network_is_compared_by_its_layers(run_script, sample):
    source = "from torch import nn\n\ndef net():\n    return nn.Sequential({}, nn.Flatten(), nn.Linear(96, 2))\n"
    for layers in ("nn.Conv2d(1, 2, 3, 10), nn.ReLU()", "nn.Conv2d(1, 2, 5, 10), nn.Tanh()"):
        Path("nets.py").write_text(source.format(layers))
        run_script("train.py", "part1", "--network", "nets.py:net", "--epochs", 1, "--batch", 64, "--data", sample)
    Path("nets.py").unlink()
    stdout = run_script("report.py", min(Path("runs").glob("part1*")), "--others", "runs")[0]
    assert get_table_rows(read_page(), 1, "comparison")[1][1] == "kernel size 5×5; tanh; no ReLU"
    assert get_checked_items(stdout, 1)[3:] == ["varied kernel size"]


def test_run_from_a_user_loop_lists_only_the_recorded_settings(run_script, sample):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4800, 2))
    save_run(model, "part1", train_losses=[4, 3, 2, 1], val_losses=[3, 2], data=sample, lr=0.5)
    assert not run_script("report.py")[1]
    page = read_page()
    assert page.xpath("//*[@class='settings']/div/*/text()") == ["lr", "0.5"]
    assert not re.search("Augment|warm-up|adam", page.xpath("string(//body)"))
    assert ">validation</text>" in Path("report/figures/part1-loss.svg").read_text()


def test_architecture_is_rebuilt_for_a_run_without_a_network_summary(run_script, root):
    run_script("report.py", root / "tests/released/runs/adam-finished")
    assert get_table_rows(read_page(), 1, "architecture")[-1] == ["total", "", "", "918"]


def test_chromium_displays_every_figure_and_prints_at_most_16_pages(report):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        assert "CI" not in os.environ, "CI must have Chromium"
        pytest.skip("Chromium is not on the PATH")
    script = "<script>onload = () => document.title = [...document.images].map(image => image.naturalWidth)</script>"
    page_path = Path("page.html").resolve()
    page_path.write_text((report.directory / "index.html").read_text() + script)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [chromium, *flags.split(), f"--user-data-dir={Path.cwd()}/profile", page_path.as_uri()]

    dom = subprocess.run([*command, "--dump-dom"], capture_output=True, text=True, timeout=120, check=True).stdout
    widths = list(map(int, re.search("<title>(.*)</title>", dom)[1].split(",")))
    assert len(widths) == len(report.page.xpath("//img"))
    assert min(widths) > 400
    subprocess.run([*command, "--print-to-pdf=page.pdf"], capture_output=True, timeout=120, check=True)
    assert 8 < len(re.findall(rb"/Type\s*/Page\b", Path("page.pdf").read_bytes())) <= 16


def test_architecture_of_sigmoid_heat_maps_has_only_the_user_layers(run_script, sample):
    def build_network():
        return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ConvTranspose2d(4, 68, 2, 2), nn.Sigmoid())

    run = train_model("part4", network=build_network, data=sample, size=32, epochs=1, batch=120)
    run_script("report.py")
    assert [row[:2] for row in get_table_rows(read_page(), 4, "architecture")[1:-1]] == [
        ["0", "conv 4×4, 3 → 4, stride 4"],
        ["1", "transposed conv 2×2, 4 → 68, stride 2; sigmoid"],
    ]
    with np.load(run.directory / "network_summary.npz") as summary:
        assert summary["heatmaps"].sum((1, 2)) == pytest.approx(68, rel=1e-3)


def test_comparison_treats_torch_objects_as_the_equivalent_settings(run_script, sample):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4800, 2))
    main_run = train_model("part1", network=model, data=sample, epochs=1, batch=96)
    settings = {"optimizer": Adam(model.parameters()), "loss": nn.MSELoss()}
    run = save_run(model, "part1", val_losses=[3, 2], data=sample, **settings)
    assert run.other_settings == {"optimizer": "Adam", "loss": "MSELoss"}
    run_script("report.py", main_run.directory, "--others", run.directory)
    assert get_table_rows(read_page(), 1, "comparison")[1][1] == "own training loop"
    assert "The loss functions differ" not in read_page().text_content()
