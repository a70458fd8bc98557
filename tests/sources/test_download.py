"""Archive downloads, from a mock mirror on the loopback interface."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.corpora import get_coco_name, make_rows, read_manifest, write_image, write_tdiuc, write_zip

pytestmark = pytest.mark.slow


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.directory / self.path.lstrip("/")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.supports_range else 0
        self.server.requests.append((path.name, start))
        if not path.exists() or start >= path.stat().st_size:
            self.send_error(416 if path.exists() else 404)
            return
        content = path.read_bytes()
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:])

    def do_HEAD(self):
        path = self.server.directory / self.path.lstrip("/")
        self.send_response(200 if path.exists() else 404)
        self.send_header("Content-Length", str(path.stat().st_size if path.exists() else 0))
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.directory, server.requests, server.supports_range = tmp_path / "served", [], True
        server.directory.mkdir()
        server.archive = write_zip(
            server.directory / "TDIUC.zip", write_tdiuc(tmp_path / "s", make_rows(images=60)), "TDIUC/"
        )
        server.partial_path = tmp_path / "cache/downloads/TDIUC.incomplete"
        server.partial_path.parent.mkdir(parents=True)
        monkeypatch.setenv("ZSVQA_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_archive_is_cached_and_only_required_images_are_extracted(zsvqa, server, tmp_path):
    assert zsvqa("prepare", "tdiuc", tmp_path / "out").code == 0
    assert server.requests == [("TDIUC.zip", 0)]
    for image_id in range(1, 70):
        write_image(tmp_path / f"shard{image_id % 2}" / get_coco_name(image_id))
    write_zip(server.directory / "train2014.zip", tmp_path / "shard0")
    write_zip(server.directory / "val2014.zip", tmp_path / "shard1")
    assert zsvqa("prepare", "tdiuc", tmp_path / "out", "--download-images").code == 0
    assert [name for name, _ in server.requests] == ["TDIUC.zip", "train2014.zip", "val2014.zip"]
    assert read_manifest(tmp_path / "out")["has_images"]
    assert len(list((tmp_path / "cache/images").rglob("*.jpg"))) == 60


@pytest.mark.parametrize("supports_range", [True, False])
def test_interrupted_download_resumes(zsvqa, server, tmp_path, supports_range):
    server.supports_range = supports_range
    server.partial_path.write_bytes(server.archive.read_bytes()[:5000])
    assert zsvqa("prepare", "tdiuc", tmp_path / "out").code == 0
    assert server.requests == [("TDIUC.zip", 5000 if supports_range else 0)]
    assert server.partial_path.with_suffix(".zip").read_bytes() == server.archive.read_bytes()


@pytest.mark.parametrize("size", [5000, 10**6])
def test_partial_file_with_other_content_is_discarded(zsvqa, server, tmp_path, size):
    server.partial_path.write_bytes(b"x" * size)
    assert zsvqa("prepare", "tdiuc", tmp_path / "out").code == 1
    assert zsvqa("prepare", "tdiuc", tmp_path / "out").code == 0


def test_download_error_names_the_cache_path(zsvqa, server, tmp_path):
    server.archive.unlink()
    outcome = zsvqa("prepare", "tdiuc", tmp_path / "out")
    assert outcome.code == 1 and "404" in outcome.err and str(server.partial_path.with_suffix(".zip")) in outcome.err


def test_unavailable_images_and_full_disk_are_reported_before_downloading(zsvqa, server, tmp_path, monkeypatch):
    rows = [row | {"image_id": 80_000_001} if row["image_id"] == 1 else row for row in make_rows(images=60)]
    command = ["prepare", write_tdiuc(tmp_path / "source", rows), tmp_path / "out", "--download-images"]
    assert "1 image (TDIUC's own) would still be missing: 80000001" in zsvqa(*command).err
    (server.directory / "train2014.zip").write_bytes(bytes(2 * 10**6))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=59 * 165_000 + 10**6))
    assert "GB free. Free disk space" in zsvqa(*command, "--skip-bad-images").err
    assert server.requests == []
