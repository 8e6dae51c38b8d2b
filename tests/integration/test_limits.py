"""Oversized input is rejected before it is read. Reading it would exceed MEMORY_LIMIT_BYTES."""

import struct
import zlib
from pathlib import Path

import pytest

resource = pytest.importorskip("resource", reason="Windows has no memory limit for a process")

MEMORY_LIMIT_BYTES = 1_000_000_000


def make_png_header(width, height):
    content = b"\x89PNG\r\n\x1a\n"
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    for chunk_type, chunk_data in ((b"IHDR", header), (b"IDAT", zlib.compress(bytes(10**6)))):
        content += (
            struct.pack(">I", len(chunk_data))
            + chunk_type
            + chunk_data
            + struct.pack(">I", zlib.crc32(chunk_type + chunk_data))
        )
    return content


def make_nested_entities_xml():
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    return f'<!DOCTYPE d [<!ENTITY e0 "ha">{entities}]><d><image file="&e10;"/></d>'.encode()


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))


@pytest.mark.parametrize(
    ("command", "file_name", "content", "message"),
    [
        ("predict.py {} --model realtime", "wide.png", make_png_header(30_000, 30_000), "250 megapixels"),
        ("predict.py {} --model realtime", "long.png", make_png_header(40_000, 9), "32,000 pixels per side"),
        ("predict.py {} --model realtime", "nested.xml", make_nested_entities_xml(), "entit"),
        ("predict.py {} --model realtime", "huge.jpg", None, "limit of 500 MB"),
        ("data_prep.py ibug {}", "huge.xml", None, "limit of 500 MB"),
        ("data_prep.py lfw {}", "huge.txt", None, "limit of 100 MB"),
        ("submit.py {}", "huge.csv", None, "limit of 500 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_oversized_input_is_rejected_under_a_memory_limit(
    start_script, monkeypatch, command, file_name, content, message
):
    with Path(file_name).open("wb") as stream:
        if content:
            stream.write(content)
        else:
            stream.truncate(2 * MEMORY_LIMIT_BYTES)  # a sparse file, which uses no disk space
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each OpenBLAS thread reserves memory
    process = start_script(*command.format(file_name).split(), preexec_fn=limit_memory)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 1
    assert file_name in output
    assert message in output
    assert "Traceback" not in output
    assert [path.name for path in Path().rglob("*")] == [file_name]
