import sys

import pytest
import torch

from zsvqa_hf.encoders import image_encoder


@pytest.mark.parametrize("error_type", [None, "ImportError", "OSError", "RuntimeError"])
def test_gpu_decoding_requires_importable_torchcodec(error_type, tmp_path, monkeypatch, caplog):
    (tmp_path / "torchcodec").mkdir()
    (tmp_path / "torchcodec/__init__.py").write_text(f"raise {error_type}('libcudart.so.13')" if error_type else "")
    (tmp_path / "torchcodec/decoders.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for name in "torchcodec", "torchcodec.decoders":
        monkeypatch.setitem(sys.modules, name, None)  # so that the fake module is removed afterwards
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(image_encoder, "_can_import_torchcodec", image_encoder._can_import_torchcodec.__wrapped__)
    assert image_encoder.supports_gpu_decoding(torch.device("cuda")) == (error_type is None)
    assert ("libcudart.so.13" in caplog.text) == (error_type is not None)
