from pathlib import Path

import pytest

from utils.errors import UserError
from utils.io.files import get_natural_sort_key, list_files_recursively, read_json, read_text, retry_on_os_error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_read_text_decodes_every_encoding_and_line_ending(encoding, line_ending):
    text = "José_Müller/01.jpg 10 20\nAnn/02.jpg 30 40\n"
    Path("a.txt").write_text(text, encoding=encoding, newline=line_ending)
    assert read_text(Path("a.txt"), limit_mb=1) == text


def test_read_text_prefers_utf8_to_the_detected_encoding():
    Path("a.txt").write_text("# ×\n1 2\n", encoding="utf-8")
    assert read_text(Path("a.txt"), limit_mb=1) == "# ×\n1 2\n"


def test_read_text_rejects_binary_data():
    Path("a.txt").write_bytes(bytes(range(255)))
    with pytest.raises(UserError, match=r"a.txt: this is not UTF-8"):
        read_text(Path("a.txt"), limit_mb=1)


def test_read_json_reports_the_line_number_of_a_syntax_error():
    Path("a.json").write_text('{\n"a": 1\n"b": 2}')
    with pytest.raises(UserError, match=r"a.json, line 3"):
        read_json(Path("a.json"))


def test_natural_sort_key_orders_numbers_by_value():
    assert sorted(["a10.jpg", "b1.jpg", "a2.jpg"], key=get_natural_sort_key) == ["a2.jpg", "a10.jpg", "b1.jpg"]


def test_list_files_recursively_skips_hidden_files_and_symlink_cycles():
    for file_path in ("top/a.jpg", "top/._a.jpg", "top/__MACOSX/b.jpg", "top/sub/c.jpg", "other/d.jpg"):
        Path(file_path).parent.mkdir(parents=True, exist_ok=True)
        Path(file_path).touch()
    Path("top/link").symlink_to("../other")
    Path("top/sub/cycle").symlink_to("..")
    assert list_files_recursively(Path("top")) == [Path("top/a.jpg"), Path("top/link/d.jpg"), Path("top/sub/c.jpg")]


def test_retry_on_os_error_raises_after_the_last_attempt(monkeypatch):
    delays_seconds = []
    monkeypatch.setattr("time.sleep", delays_seconds.append)
    with pytest.raises(FileNotFoundError):
        retry_on_os_error(Path("missing").read_bytes)
    assert delays_seconds == [1, 3, 9]
