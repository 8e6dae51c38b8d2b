import os
from pathlib import Path

import pytest

from utils.errors import UserError
from utils.inference.inputs import list_input_files
from utils.io.outputs import write_output


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def list_inputs(**options):
    return [str(path) for path in list_input_files([Path("in")], **options)]


def test_directory_expands_to_images_and_videos_and_warns_about_unsupported_formats(capsys):
    expected = ["in/a.pgm", "in/b.PPM", "in/c.jpg", "in/card/00001.MTS", "in/d.3gp"]
    create_files(*expected, "in/c.NEF", "in/e.dng", "in/notes.txt", "in/._a.pgm", "in/.thumbnails/a.jpg")
    assert list_inputs() == expected
    assert "in/e.dng: this format cannot be read, so 1 " in capsys.readouterr().err


def test_symlinked_directory_is_listed_once_and_cycle_terminates():
    create_files("in/a/1.jpg", "external/2.jpg")
    for link, target in (("in/b", "../external"), ("in/c", "../external"), ("in/d", "a"), ("in/a/up", "../..")):
        Path(link).symlink_to(target)
    assert list_inputs() == ["in/a/1.jpg", "in/b/2.jpg"]


def test_unreadable_subdirectory_is_named_in_error(monkeypatch):
    # File permissions do not apply to root, which runs the tests in Colab and in CI.
    def scan_or_deny_directory(path, original_scandir=os.scandir):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    create_files("in/a.jpg", "in/locked/b.jpg")
    monkeypatch.setattr(os, "scandir", scan_or_deny_directory)
    with pytest.raises(UserError, match="in/locked: this directory cannot be read"):
        list_inputs()


def test_generated_drawing_is_skipped_but_user_image_with_same_suffix_is_listed():
    create_files("in/a.jpg", "in/match_points.jpg")
    write_output(Path("in/a_points.jpg"), b"drawn")
    assert list_inputs(drawing_directory=Path("in")) == ["in/a.jpg", "in/match_points.jpg"]
