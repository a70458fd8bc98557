import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support.tiny_encoders import save_encoder

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.encoders.pretrained import Pretrained
from zsvqa_hf.encoders.region_encoder import open_region_encoder
from zsvqa_hf.encoders.text_encoder import LanguageModel, TextEncoder
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.hashing import hash_bytes
from zsvqa_hf.io.images import open_rgb
from zsvqa_hf.io.store import ArrayStore
from zsvqa_hf.models.open_vocab.lexicon import list_general_words
from zsvqa_hf.models.open_vocab.recipe import FLAN_T5, SIGLIP
from zsvqa_hf.models.trained import TrainedModel
from zsvqa_hf.training.train import train


def open_text_encoder(name):
    return TextEncoder(Pretrained.open(name, hint=""))


@pytest.mark.slow
def test_pretrained_siglip_embeddings_match_fp32_reference(prepared):
    path, texts = next(iter(Prepared.open(prepared).image_paths().values())), ["a photo of a red square", "okapi"]
    inputs = hf.AutoProcessor.from_pretrained(SIGLIP)(
        images=open_rgb(path), text=texts, padding="max_length", return_tensors="pt"
    )
    with torch.no_grad():
        reference = hf.AutoModel.from_pretrained(SIGLIP)(**inputs)
    encoder, tower = open_region_encoder(SIGLIP), open_text_encoder(SIGLIP)
    [features] = encoder.encode(encoder.load_pixels(path)[None], torch.device("cpu")).float()
    assert features.shape == (50, 768)
    assert features[0] @ reference.image_embeds[0] > 0.998
    assert (tower.embed(texts) * reference.text_embeds).sum(1).min() > 0.998
    words = list_general_words(tower.tokenizer)
    assert len(words) > 10_000
    assert words.index("water") < words.index("helicopter")


@pytest.mark.slow
def test_language_model_embeddings_reproduce_first_token_log_probabilities():
    prompts, answers = (
        ["How is the weather?", "What is the couch made of? Short answer:"],
        ["cloudy", "leather", "sunny"],
    )
    language_model = LanguageModel(Pretrained.open(FLAN_T5, hint=""))
    inputs = language_model.tokenizer(prompts, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = hf.AutoModelForSeq2SeqLM.from_pretrained(FLAN_T5)(
            **inputs, decoder_input_ids=torch.zeros(2, 1).long()
        ).logits
    reference = logits[:, 0].log_softmax(1)[:, [ids[0] for ids in language_model.tokenizer(answers)["input_ids"]]]
    first_token_embeddings, is_multi_token = language_model.embed_first_tokens(answers)
    torch.testing.assert_close(
        language_model.embed(prompts).float() @ first_token_embeddings.float().T, reference, atol=0.3, rtol=0
    )
    assert is_multi_token.tolist() == [True, False, False]


def test_region_features_depend_only_on_their_patches(tmp_path):
    """Without layers, a patch depends only on its own pixels. A 14 by 14 patch grid gives regions of 2 by 2 patches."""
    save_encoder(tmp_path, "vit")
    config = hf.ViTConfig(hidden_size=16, num_hidden_layers=0, num_attention_heads=1, image_size=28, patch_size=2)
    hf.ViTModel(config).save_pretrained(tmp_path)
    settings = tmp_path / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace("32", "28"))
    blank = torch.zeros(28, 28, 3, dtype=torch.uint8)
    marked = blank.clone()
    marked[4:8, 20:24] = 255
    before, after = open_region_encoder(str(tmp_path)).encode(torch.stack([blank, marked]), torch.device("cpu"))
    assert (before != after).any(1).nonzero().flatten().tolist() == [0, 1 + 1 * 7 + 5]


def test_text_is_encoded_once_regardless_of_batch(tmp_path, monkeypatch):
    name = save_encoder(tmp_path, "bert", seed=5)
    texts = [f"what {'color ' * length}" for length in range(20)]
    first = open_text_encoder(name).embed(texts)
    inputs = hf.AutoTokenizer.from_pretrained(name)(texts[0], return_tensors="pt")
    reference = hf.AutoModel.from_pretrained(name)(**inputs).last_hidden_state.mean(1)
    assert torch.cosine_similarity(reference, first[:1].float()) > 0.999
    monkeypatch.setattr(Pretrained, "load_frozen", lambda *_, **__: pytest.fail("the cache contains every text"))
    assert open_text_encoder(name).embed(texts[::-1] + texts).equal(torch.cat([first.flip(0), first]))


@pytest.mark.parametrize("architecture", ["clip", "vit", "resnet"])
@pytest.mark.slow
def test_open_vocab_trains_with_other_image_encoders(prepared, encoders, architecture, tmp_path):
    options = encoders | {"image_encoder": save_encoder(tmp_path / architecture, architecture)}
    run = train(prepared, "zero_shot", "open_vocab", tmp_path / "run", epochs=2, **options)
    assert run.record.curve[1].loss < run.record.curve[0].loss
    assert TrainedModel.load(run.root).recipe.lexicon.visual.shape[1] == (16 if architecture == "clip" else 0)


def test_sharded_weights_give_equal_embeddings(encoders, tmp_path):
    hf.AutoModel.from_pretrained(encoders["text_encoder"]).save_pretrained(tmp_path, max_shard_size="20KB")
    hf.AutoTokenizer.from_pretrained(encoders["text_encoder"]).save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert (
        open_text_encoder(str(tmp_path))
        .embed(["how"])
        .equal(open_text_encoder(encoders["text_encoder"]).embed(["how"]))
    )


@pytest.mark.slow
def test_encoder_of_wrong_type_is_rejected(prepared, encoders, tmp_path):
    for options, message in [
        ({"image_encoder": encoders["text_encoder"]}, "preprocessor_config.json"),
        ({"text_encoder": save_encoder(tmp_path / "vit", "vit")}, "`text_encoder=`"),
        ({"language_model": encoders["text_encoder"]}, "`language_model=`"),
        ({"text_encoder": str(tmp_path)}, "has no config.json"),
    ]:
        with pytest.raises(ZsvqaError, match=message):
            train(prepared, "zero_shot", "open_vocab", tmp_path / "run", **encoders | options)


def test_checkpoint_with_missing_weights_is_rejected(encoders, tmp_path):
    path = Path(shutil.copytree(encoders["text_encoder"], tmp_path / "bert"), "model.safetensors")
    save_file({name: value.clone() for name, value in load_file(path).items() if "intermediate" not in name}, path)
    with pytest.raises(ZsvqaError, match=r"lack .*intermediate"):
        open_text_encoder(str(path.parent)).embed(["how"])


@pytest.mark.slow
def test_run_rejects_changed_encoder_and_damaged_lexicon(prepared, encoders, tmp_path):
    train(prepared, "zero_shot", "open_vocab", tmp_path, epochs=1, **encoders)
    content = (lexicon := tmp_path / "lexicon.safetensors").read_bytes()
    lexicon.write_bytes(b"cut")
    with pytest.raises(ZsvqaError, match=r"lexicon\.safetensors is missing or damaged"):
        TrainedModel.load(tmp_path)
    lexicon.write_bytes(content)
    save_encoder(tmp_path / "text_encoder", "bert", seed=1)
    with pytest.raises(ZsvqaError, match="is not the text encoder that"):
        TrainedModel.load(tmp_path)


def test_t5_in_fp16_keeps_overflowing_layers_in_fp32(encoders, monkeypatch):
    monkeypatch.setattr("zsvqa_hf.runtime.devices.get_half_dtype", lambda device: torch.float16)
    model = Pretrained.open(encoders["language_model"], hint="").load_frozen(hf.AutoModelForSeq2SeqLM)
    dtypes = {name: weights.dtype for name, weights in model.named_parameters()}
    assert {dtype for name, dtype in dtypes.items() if ".wo." in name} == {torch.float32}
    assert {dtype for name, dtype in dtypes.items() if ".q." in name} == {torch.float16}


def test_legacy_language_model_rows_are_used_only_if_computed_in_bf16(encoders, tmp_path, monkeypatch):
    monkeypatch.setenv("ZSVQA_CACHE", str(tmp_path))
    language_model = LanguageModel(Pretrained.open(encoders["language_model"], hint=""))
    from_bf16, from_fp16 = (torch.rand(17).add(1).to(dtype).half() for dtype in (torch.bfloat16, torch.float16))
    keys = [hash_bytes(b"how"), hash_bytes(b"what")]
    ArrayStore(tmp_path / "text-features" / language_model.fingerprint).add(
        keys, torch.stack([from_bf16, from_fp16]).numpy()
    )
    how, what = language_model.embed(["how", "what"])
    assert how.equal(from_bf16) and not what.equal(from_fp16)


@pytest.mark.slow
def test_finished_run_detects_changed_text_encoder_and_stores_no_path(prepared, encoders, tmp_path):
    options = encoders | {"text_encoder": save_encoder(tmp_path / "bert", "bert", seed=7), "epochs": 1}
    train(prepared, "zero_shot", "open_vocab", tmp_path / "run", **options)
    assert str(tmp_path.parent) not in (tmp_path / "run/run.json").read_text()
    save_encoder(tmp_path / "bert", "bert", seed=8)
    with pytest.raises(ZsvqaError, match="other weights of its text encoder"):
        train(prepared, "zero_shot", "open_vocab", tmp_path / "run", **options)
