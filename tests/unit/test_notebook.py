from pathlib import Path

from utils.notebook import restore_archive, write_archive


def test_restore_archive_rejects_a_truncated_archive():
    directory = Path("data")
    directory.mkdir()
    for name in (".complete", "a", "b"):  # a restored directory has the marker
        (directory / name).write_bytes(b"x" * 5000)
    write_archive(Path("data.tar"), directory)
    assert restore_archive(Path("data.tar"), Path("restored"))
    assert Path("restored/b").read_bytes() == b"x" * 5000
    for byte_count in (0, 3000, 6656, 9000):
        Path("truncated.tar").write_bytes(Path("data.tar").read_bytes()[:byte_count])
        assert not restore_archive(Path("truncated.tar"), Path(f"truncated-{byte_count}"))
