import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from utils.errors import UserError
from utils.io import files
from utils.io.files import write_bytes
from utils.io.outputs import (
    MANIFEST_FILE,
    allow_overwrite,
    check_outputs,
    is_unmodified_output,
    open_output,
    write_output,
)

OUTPUT_PATH = Path("results/a.csv")
TIMEOUT_SECONDS = 60


def list_file_names(directory="results"):
    return sorted(path.name for path in Path(directory).iterdir())


def test_manifest_lists_checksum_and_name_once():
    write_output(OUTPUT_PATH, b"first")
    write_output(OUTPUT_PATH, b"first")
    assert Path("results", MANIFEST_FILE).read_text() == f"{hashlib.sha256(b'first').hexdigest()}  a.csv\n"


def test_output_is_replaced_in_a_copy_of_its_directory():
    write_output(OUTPUT_PATH, b"first")
    shutil.copytree("results", "copy", copy_function=shutil.copyfile)  # with new modification times, as on Drive
    for path in (OUTPUT_PATH, Path("copy/a.csv")):
        check_outputs([path])
        write_output(path, b"second")
        assert path.read_bytes() == b"second"
        assert list_file_names(path.parent) == [MANIFEST_FILE, "a.csv"]


@pytest.mark.parametrize("copy_name", ["best.csv", "my a.csv"])
def test_copy_of_an_output_with_a_different_name_is_not_replaced(copy_name):
    write_output(OUTPUT_PATH, b"first")
    copy_path = shutil.copy(OUTPUT_PATH, OUTPUT_PATH.with_name(copy_name))
    assert not is_unmodified_output(copy_path)
    with pytest.raises(UserError, match=f"{copy_name} is not listed as an output.*--overwrite"):
        write_output(copy_path, b"second")
    assert copy_path.read_bytes() == b"first"


def test_edit_with_the_same_size_and_modification_time_is_detected():
    write_output(OUTPUT_PATH, b"first")
    stat_result = OUTPUT_PATH.stat()
    OUTPUT_PATH.write_bytes(b"firsT")
    os.utime(OUTPUT_PATH, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    with pytest.raises(UserError, match=r"a.csv was changed since"):
        check_outputs([OUTPUT_PATH])


def test_edit_during_the_write_is_preserved():
    write_output(OUTPUT_PATH, b"first")
    with pytest.raises(UserError, match="was changed since"), open_output(OUTPUT_PATH) as temporary_path:
        temporary_path.write_bytes(b"second")
        OUTPUT_PATH.write_bytes(b"edited")
    assert OUTPUT_PATH.read_bytes() == b"edited"
    assert list_file_names() == [MANIFEST_FILE, "a.csv"]


def test_empty_file_is_replaced():
    Path("a.csv").touch()
    write_output(Path("a.csv"), b"first")
    assert Path("a.csv").read_bytes() == b"first"


def test_overwrite_replaces_an_unlisted_file_inside_its_block_only():
    for name in ("a.csv", "b.csv"):
        Path(name).write_bytes(b"user data")
    with allow_overwrite():
        write_output(Path("a.csv"), b"first")
    assert Path("a.csv").read_bytes() == b"first"
    assert is_unmodified_output(Path("a.csv"))
    with pytest.raises(UserError, match="would be lost"):
        write_output(Path("b.csv"), b"first")


def test_symlink_is_preserved_and_its_target_is_protected():
    Path("results").mkdir()
    link_path = Path("link.json")
    link_path.symlink_to(OUTPUT_PATH)
    for content in (b"first", b"second"):
        with open_output(link_path) as temporary_path:
            assert temporary_path.suffix == ".json"
            temporary_path.write_bytes(content)
    assert link_path.is_symlink()
    assert OUTPUT_PATH.read_bytes() == b"second"
    OUTPUT_PATH.write_bytes(b"edited")
    with pytest.raises(UserError, match=r"link.json was changed"):
        check_outputs([link_path])


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_input_is_protected_through_a_link_even_with_overwrite(create_link):
    write_output(OUTPUT_PATH, b"first")
    create_link(Path("link.csv"), OUTPUT_PATH)
    with allow_overwrite(), pytest.raises(UserError, match="is an input"):
        check_outputs([Path("link.csv")], inputs=[OUTPUT_PATH])


@pytest.mark.parametrize(("path", "message"), [("results", "is a directory"), ("results/a.csv/b/c", "not a directory")])
def test_check_outputs_rejects_an_unwritable_path_even_with_overwrite(path, message):
    write_output(OUTPUT_PATH, b"first")
    with allow_overwrite(), pytest.raises(UserError, match=message):
        check_outputs([Path(path)])


def test_check_outputs_creates_no_directory():
    check_outputs([OUTPUT_PATH])
    assert list_file_names(".") == []


def test_nested_write_creates_one_temporary_file(monkeypatch):
    temporary_paths = []
    make_temporary_path = files.make_temporary_path

    def record_temporary_path(path):
        temporary_paths.append(make_temporary_path(path))
        return temporary_paths[-1]

    monkeypatch.setattr(files, "make_temporary_path", record_temporary_path)
    with open_output(OUTPUT_PATH) as temporary_path:
        write_bytes(temporary_path, b"first")
    assert temporary_paths == [temporary_path]
    assert OUTPUT_PATH.read_bytes() == b"first"


def test_concurrent_writers_have_separate_temporary_files():
    with open_output(OUTPUT_PATH) as first_path, open_output(OUTPUT_PATH) as second_path:
        first_path.write_bytes(b"first")
        second_path.write_bytes(b"second")
        assert first_path.read_bytes() == b"first"
    write_output(OUTPUT_PATH, b"third")
    assert list_file_names() == [MANIFEST_FILE, "a.csv"]


def test_temporary_file_is_removed_only_after_its_process_has_exited(root):
    program = (
        "from pathlib import Path\n"
        "from utils.io.outputs import open_output\n"
        "with open_output(Path('results/b.csv')) as path:\n"
        "    path.write_text('partial'); print(path, flush=True); input()"
    )
    command = [sys.executable, "-c", program]
    environment = os.environ | {"PYTHONPATH": str(root)}
    with subprocess.Popen(
        command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        temporary_path = Path(process.stdout.readline().strip())
        Path("results/.draft-notes.md").write_text("user data")
        write_output(OUTPUT_PATH, b"first")
        assert temporary_path.read_text() == "partial"
        process.kill()
    subprocess.run(command, input="\n", env=environment, text=True, check=True, timeout=TIMEOUT_SECONDS)
    assert list_file_names() == [".draft-notes.md", MANIFEST_FILE, "a.csv", "b.csv"]


def test_output_in_a_released_manifest_is_replaced(root):
    shutil.copytree(root / "tests/released/outputs/with_manifest", "results")
    write_output(Path("results/predictions.csv"), b"new")
    assert Path("results/predictions.csv").read_bytes() == b"new"
