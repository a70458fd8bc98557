import pytest
from support.tiny_encoders import save_encoder
from support.tiny_vlms import save_vlm

from zsvqa_hf.training.train import train


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("models") / "llava", "llava")


@pytest.fixture(scope="session")
def runs(data, tmp_path_factory):
    """Runs of `bow` and `open_vocab` on zero_shot. The encoders' original directories no longer exist."""
    directory = tmp_path_factory.mktemp("runs")
    encoders = {
        "image_encoder": save_encoder(directory / "encoders/siglip", "siglip"),
        "text_encoder": save_encoder(directory / "encoders/bert", "bert"),
        "language_model": save_encoder(directory / "encoders/t5", "t5"),
    }
    runs = {
        "bow": train(data, "zero_shot", "bow", directory / "bow", epochs=2),
        "open_vocab": train(data, "zero_shot", "open_vocab", directory / "open_vocab", epochs=2, **encoders),
    }
    (directory / "encoders").rename(directory / "moved")
    return runs
