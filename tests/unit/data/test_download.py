import io
import ssl
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certifi
import pytest

from utils.data.download import download_archive
from utils.errors import UserError


def make_tar(member_name, content=b"x" * 5000):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo(member_name)
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


@pytest.mark.parametrize("supports_range", [True, False])
def test_interrupted_download_resumes(server, supports_range):
    server.content = make_tar("a.txt")
    server.disconnect_after_bytes = 3000
    server.supports_range = supports_range
    with pytest.raises(UserError, match="same command"):
        download_archive([server.url], Path("set"))
    assert not Path("set").exists()
    assert (download_archive([server.url], Path("set")) / "a.txt").read_bytes() == b"x" * 5000
    download_archive([server.url], Path("set"))
    assert server.start_offsets == [0, 3000 if supports_range else 0]


def test_concurrent_downloads_send_one_request(server):
    server.content = make_tar("a.txt")
    with ThreadPoolExecutor() as pool:
        directories = list(pool.map(download_archive, [[server.url]] * 2, [Path("set")] * 2))
    assert [(directory / "a.txt").stat().st_size for directory in directories] == [5000, 5000]
    assert server.start_offsets == [0]


def test_https_is_verified_with_certifi_if_the_system_has_no_certificates(server, monkeypatch):
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem {subject}"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certificate.pem", "key.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.content = make_tar("a.txt")
    url = server.url.replace("http:", "https:")
    monkeypatch.setenv("SSL_CERT_FILE", "none")
    monkeypatch.setenv("SSL_CERT_DIR", "none")
    with pytest.raises(UserError, match="CERTIFICATE_VERIFY_FAILED"):
        download_archive([url], Path("set"))
    monkeypatch.setattr(certifi, "where", lambda: "certificate.pem")
    assert (download_archive([url], Path("set")) / "a.txt").exists()


def test_html_response_is_rejected_and_deleted(server):
    server.content = b"<html>Not here</html>"
    with pytest.raises(UserError, match="web page"):
        download_archive([server.url], Path("set"))
    assert not list(Path().iterdir())


def test_archive_member_outside_the_directory_is_rejected(server):
    server.content = make_tar("../outside.txt")
    with pytest.raises(UserError):
        download_archive([server.url], Path("in/set"))
    assert not list(Path().rglob("outside.txt"))


@pytest.mark.parametrize("dataset", ["ibug", "imm"])
def test_data_prep_downloads_if_no_source_is_given(server, run_script, sample_zip_bytes, dataset):
    server.content = sample_zip_bytes
    assert f"Wrote data/{dataset}" in run_script("data_prep.py", dataset, "--url", server.url).out
    assert "up to date" in run_script("data_prep.py", dataset, "--url", server.url).out
    assert len(server.start_offsets) == 1
