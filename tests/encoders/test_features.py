import dataclasses
import json
import os
import shutil
import socket
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import get_shared_path
from support.reference_models import compute_reference_features, save_random_encoder

from zsvqa_hf.encoders import image_features, pretrained
from zsvqa_hf.encoders.cache import CachedArrays
from zsvqa_hf.encoders.image_encoder import ImageEncoder
from zsvqa_hf.encoders.image_features import encode_images
from zsvqa_hf.encoders.pretrained import RESNET18
from zsvqa_hf.encoders.timm_encoder import open_timm_encoder
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io import digests
from zsvqa_hf.io.store import ArrayStore

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def jpeg_paths(tmp_path):
    """Twelve smooth, distinct JPEGs."""
    rng = np.random.default_rng(0)
    paths = [str(tmp_path / f"{index}.jpg") for index in range(12)]
    for path in paths:
        Image.fromarray(rng.integers(256, size=(4, 5, 3), dtype=np.uint8)).resize((120, 90)).save(path)
    return paths


@pytest.fixture
def instrumented_encoder(tiny_encoder, monkeypatch):
    """The tiny encoder, and a list that records the size of each batch that it encodes."""
    batches, encode = [], ImageEncoder.encode
    monkeypatch.setattr(ImageEncoder, "encode", lambda *args: batches.append(len(args[1])) or encode(*args))
    return open_timm_encoder(tiny_encoder), batches


@pytest.fixture(params=[False, True], ids=["pillow", "torchcodec"])
def gpu_decoding(request):
    """On a CPU, the GPU's path runs with torchcodec's CPU decoder."""
    if request.param:
        pytest.importorskip("torchcodec")
    return request.param


def compute_features(encoder, paths, device=CPU, **options):
    return encode_images(encoder, paths, device, **options).take(torch.arange(len(paths))).cpu()


def compute_max_relative_error(features, expected):
    return float(((features - expected).norm(dim=1) / expected.norm(dim=1)).max())


@pytest.mark.downloads
@pytest.mark.slow
def test_resnet18_features_match_reference_implementation(device, gpu_decoding, tmp_path):
    originals = sorted(get_shared_path("data/photos/Images/val2014").iterdir())[:8]
    paths = [str(tmp_path / path.name) for path in originals]
    for original, path in zip(originals, paths, strict=True):
        Image.open(original).resize((640, 480)).save(path, quality=90)
    reference = timm.create_model("resnet18")
    timm.models.load_checkpoint(
        reference, str(pretrained.locate_model_files(RESNET18, ["model.safetensors"], hint="")[0])
    )
    features = compute_features(open_timm_encoder(RESNET18), paths, device, gpu_decoding=gpu_decoding)
    assert features.shape == (8, 512)
    assert compute_max_relative_error(features, compute_reference_features(reference, paths)) < 0.05


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.slow
def test_pillow_and_torchcodec_decode_equal_pixels(tiny_encoder, tmp_path, device, resample):
    pytest.importorskip("torchcodec")
    rng, paths = np.random.default_rng(0), [str(tmp_path / f"{index}.jpg") for index in range(300)]
    for index, path in enumerate(paths):
        image = Image.fromarray(rng.integers(256, size=(4, 5, 3), dtype=np.uint8))
        image = image.resize([(240, 180), (181, 243), (50, 40)][index % 3], Image.Resampling.BICUBIC)
        image.convert("RGB" if index % 7 else "L").save(path, quality=95, progressive=index % 5 == 0)
    overrides = {"build": lambda device: torch.nn.Flatten(), "fingerprint": f"pixels-{resample}", "resample": resample}
    encoder = dataclasses.replace(open_timm_encoder(tiny_encoder), **overrides)
    reference, accelerated = (
        compute_features(encoder, paths, device, gpu_decoding=use_gpu) for use_gpu in (False, True)
    )
    assert (reference - accelerated).abs().mean(1).max() < 4  # of 255; nvJPEG does not interpolate the colour planes


def test_unsupported_resampling_filter_falls_back_to_pillow(tiny_encoder, jpeg_paths):
    encoder = dataclasses.replace(
        open_timm_encoder(tiny_encoder), resample=Image.Resampling.LANCZOS, fingerprint="sharp"
    )
    assert torch.equal(*(compute_features(encoder, jpeg_paths, gpu_decoding=use_gpu) for use_gpu in (True, False)))


@pytest.mark.slow
def test_vgg19_features_are_fc7(jpeg_paths, tmp_path, device):
    reference = save_random_encoder(tmp_path / "vgg", "vgg19")
    features = compute_features(open_timm_encoder(str(tmp_path / "vgg")), jpeg_paths[:2], device)
    shutil.rmtree(tmp_path / "vgg")  # half a gigabyte
    assert features.shape == (2, 4096)
    assert compute_max_relative_error(features, compute_reference_features(reference, jpeg_paths[:2])) < 0.05


def test_images_are_decoded_by_content_not_extension(instrumented_encoder, jpeg_paths, tmp_path, device, gpu_decoding):
    upright = Image.open(jpeg_paths[0])
    grey, exif = upright.convert("L"), Image.Exif()
    exif[0x0112] = 6
    paths = [str(tmp_path / f"{name}.jpg") for name in ("png", "cmyk", "rotated", "grey", "grey_rgb")]
    upright.convert("RGBA").save(paths[0], "PNG")
    upright.convert("CMYK").save(paths[1], quality=100)
    upright.transpose(Image.Transpose.ROTATE_90).save(paths[2], exif=exif, quality=100, subsampling=0)
    grey.save(paths[3], quality=100)
    grey.convert("RGB").save(paths[4], quality=100)
    features = compute_features(instrumented_encoder[0], [*paths, *jpeg_paths[:2]], device, gpu_decoding=gpu_decoding)
    distinct_image_error = compute_max_relative_error(features[[6]], features[[5]])
    assert compute_max_relative_error(features[:4], features[[5, 5, 5, 4]]) < distinct_image_error / 10


def test_image_is_encoded_once_regardless_of_path_and_batch(instrumented_encoder, jpeg_paths, tmp_path):
    encoder, batches = instrumented_encoder
    first = compute_features(encoder, jpeg_paths[:8])
    copy = str(shutil.copy(jpeg_paths[0], tmp_path / "copy.jpg"))
    second = compute_features(encoder, [copy, *jpeg_paths[::-1], jpeg_paths[1]])
    assert sum(batches) == len(jpeg_paths)
    assert torch.equal(second[[0, -1, -2]], first[[0, 1, 0]])
    compute_features(dataclasses.replace(encoder, build=lambda device: pytest.fail("built the network")), jpeg_paths)


def test_modified_image_with_same_size_and_mtime_is_encoded_again(instrumented_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_MIN_FILE_AGE_NS", 0)  # treat the file as old, so that its digest is cached
    path = tmp_path / "image.bmp"
    Image.new("RGB", (32, 32), "red").save(path)
    before, status = compute_features(instrumented_encoder[0], [str(path)]), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        Image.new("RGB", (32, 32), "blue").save(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert not torch.equal(compute_features(instrumented_encoder[0], [str(path)]), before)


def test_unmodified_file_is_not_hashed_again(jpeg_paths, monkeypatch):
    monkeypatch.setattr(digests, "_MIN_FILE_AGE_NS", 0)
    first = digests.hash_files(jpeg_paths)
    monkeypatch.setattr(digests, "hash_file", lambda path: pytest.fail(f"read {path}"))
    assert digests.hash_files(jpeg_paths) == first


def test_different_weights_at_same_path_get_separate_cache_entries(jpeg_paths, tmp_path):
    for seed in 1, 2:
        reference = save_random_encoder(tmp_path / "encoder", "test_resnet", size=64, seed=seed)
        features = compute_features(open_timm_encoder(str(tmp_path / "encoder")), jpeg_paths)
        assert compute_max_relative_error(features, compute_reference_features(reference, jpeg_paths, size=64)) < 0.03


def test_features_above_capacity_stream_from_cache(instrumented_encoder, jpeg_paths, monkeypatch, device):
    resident = encode_images(instrumented_encoder[0], jpeg_paths, device)
    monkeypatch.setattr(image_features, "get_feature_capacity", lambda device: 100)
    streamed = encode_images(instrumented_encoder[0], jpeg_paths, device)
    images = torch.tensor([7, 0, 7, 11], device=device)
    assert (resident.is_resident, streamed.is_resident) == (True, False)
    assert torch.equal(streamed.take(images), resident.take(images))
    mean, deviation = streamed.compute_moments(images)
    torch.testing.assert_close(mean, resident.take(images).mean(0).cpu())
    torch.testing.assert_close(deviation, resident.take(images).std(0, correction=0).cpu())


@pytest.mark.parametrize("missing", [0, 1, 30])
def test_unusable_images_are_reported_together(instrumented_encoder, jpeg_paths, tmp_path, missing, gpu_decoding):
    empty, truncated, text = map(Path, jpeg_paths[:3])
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-200])
    text.write_text("<html>")
    missing_paths = [str(tmp_path / f"missing{index}.jpg") for index in range(missing)]
    with pytest.raises(ZsvqaError, match=f"{missing + 3} of {missing + 12} images cannot be used") as error:
        encode_images(instrumented_encoder[0], jpeg_paths + missing_paths, CPU, gpu_decoding=gpu_decoding)
    listing = str(error.value)
    if missing > 20:
        listing = Path(listing.split("The whole list is in ")[1].splitlines()[0].rstrip(".")).read_text()
    assert [path for path in jpeg_paths + missing_paths if path in listing] == jpeg_paths[:3] + missing_paths


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda directory: (directory / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut"), "is damaged"),
        (lambda directory: (directory / "config.json").write_text('{"model_type": "vit"}'), "architecture"),
    ],
)
def test_invalid_encoder_directory_raises_one_error(tiny_encoder, jpeg_paths, tmp_path, damage, message):
    damage(directory := Path(shutil.copytree(tiny_encoder, tmp_path / "encoder")))
    with pytest.raises(ZsvqaError, match=f"{message}.*image_encoder=.resnet18"):
        compute_features(open_timm_encoder(str(directory)), jpeg_paths)


def test_hub_timeout_raises_one_error(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        address = f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *parts: "/".join([address, *parts]))
        monkeypatch.setattr(pretrained, "_HUB_TIMEOUT_SECONDS", 0.2)
        with pytest.raises(ZsvqaError, match=r"cannot be downloaded.*image_encoder=.resnet18"):
            open_timm_encoder("timm/not-in-the-cache")


def test_cache_layout_records_settings_and_newer_version_is_rejected(instrumented_encoder, jpeg_paths, empty_cache):
    compute_features(instrumented_encoder[0], jpeg_paths)
    (layout,) = empty_cache.glob("features/*/*/layout.json")
    precision = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    assert json.loads(layout.read_text())["made_with"] == {"precision": precision, "decoder": "pillow"}
    layout.write_text('{"format_version": 2}')
    with pytest.raises(ZsvqaError, match="newer release"):
        compute_features(instrumented_encoder[0], jpeg_paths)


def test_legacy_cache_entries_are_combined_with_new_entries(instrumented_encoder, jpeg_paths, empty_cache):
    encoder, batches = instrumented_encoder
    legacy_rows = np.arange(5 * 96, dtype=np.float16).reshape(5, 96)
    ArrayStore(empty_cache / "features" / encoder.fingerprint).add(digests.hash_files(jpeg_paths[3:8]), legacy_rows)
    features = compute_features(encoder, jpeg_paths)
    assert sum(batches) == 7 and np.array_equal(features[3:8], legacy_rows)
    assert torch.equal(features[8:], compute_features(encoder, jpeg_paths[8:]))


def test_invalid_exif_does_not_prevent_decoding(instrumented_encoder, jpeg_paths, tmp_path):
    Image.open(jpeg_paths[0]).save(tmp_path / "untagged.jpg")
    Image.open(jpeg_paths[0]).save(tmp_path / "tagged.jpg", exif=b"Exif\0\0not a TIFF header")
    assert torch.equal(
        *compute_features(instrumented_encoder[0], [str(tmp_path / "untagged.jpg"), str(tmp_path / "tagged.jpg")])
    )


@pytest.mark.slow
@given(truncated_file=st.sampled_from(["rows.bin", "keys.bin"]), byte_count=st.integers(0, 80))
def test_truncated_store_keeps_complete_rows_and_recovers(tmp_path_factory, truncated_file, byte_count):
    directory = tmp_path_factory.mktemp("store")
    keys, rows = [bytes([index]) * 16 for index in range(5)], np.arange(40, dtype=np.float16).reshape(5, 2, 4)
    ArrayStore(directory).add(keys, rows)
    os.truncate(directory / truncated_file, byte_count)
    assert (ArrayStore(directory).find(keys) >= 0).tolist() == [row < byte_count // 16 for row in range(5)]
    ArrayStore(directory).add(keys[::-1], rows[::-1])
    positions = (store := ArrayStore(directory)).find(keys)
    assert np.array_equal(store.read_array()[positions], rows)
    assert len(store.read_array()) == 5


@given(stored=st.lists(st.integers(0, 9), min_size=1, unique=True), requested=st.lists(st.none() | st.integers(0, 9)))
def test_store_finds_only_stored_keys_including_repeats(tmp_path_factory, stored, requested):
    store = ArrayStore(tmp_path_factory.mktemp("store"))
    store.add([bytes([index]) * 16 for index in stored], np.array(stored)[:, None])
    positions = store.find([b"" if index is None else bytes([index]) * 16 for index in requested])
    assert positions.tolist() == [stored.index(index) if index in stored else -1 for index in requested]


@pytest.mark.slow
def test_large_key_set_is_encoded_in_chunks_with_bounded_write_count(empty_cache, monkeypatch):
    keys, sizes, writes, add = [index.to_bytes(16) for index in range(3001)], [], [], ArrayStore.add
    monkeypatch.setattr(ArrayStore, "add", lambda *args: writes.append(add(*args)))

    def encode(requested):
        sizes.append(len(requested))
        return np.array([[int.from_bytes(key)] for key in requested])

    cache = CachedArrays("features", "numbers", {"precision": "fp32"})
    assert cache.fill(keys, encode, chunk_size=2, label="") == 3001
    assert max(sizes) == 2 and len(writes) <= 256
    assert cache.make_reader(keys)(np.arange(3001)).ravel().tolist() == list(range(3001))
