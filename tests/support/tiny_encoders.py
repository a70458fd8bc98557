"""Very small `transformers` models with random weights, saved as a user's would be."""

import json
import string

import torch
import transformers as hf

# Four words that occur in no demo question, then words that occur in many.
GENERAL_WORDS = ["quasar", "lagoon", "tundra", "sonnet", "what", "color", "the", "how", "many", "there", "yes"]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION_SIZES = {"image_size": 32, "patch_size": 8}


def build_tokenizer():
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GENERAL_WORDS, *letters, *(f"##{c}" for c in letters)]
    return hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def save_encoder(directory, architecture, seed=0):
    torch.manual_seed(seed)
    text = SIZES | {"vocab_size": len(build_tokenizer()), "max_position_embeddings": 64}
    towers = {
        "text_config": text | {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3},
        "vision_config": SIZES | VISION_SIZES,
    }
    config = {
        "bert": lambda: hf.BertConfig(**text),
        "siglip": lambda: hf.SiglipConfig(**towers),
        "clip": lambda: hf.CLIPConfig(**towers, projection_dim=16),
        "vit": lambda: hf.ViTConfig(**SIZES, **VISION_SIZES),
        "resnet": lambda: hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        "t5": lambda: hf.T5Config(
            vocab_size=len(build_tokenizer()),
            d_model=16,
            d_kv=8,
            d_ff=16,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
        ),
    }[architecture]()
    (hf.AutoModelForSeq2SeqLM if architecture == "t5" else hf.AutoModel).from_config(config).save_pretrained(directory)
    if architecture in ("bert", "t5", "siglip", "clip"):
        build_tokenizer().save_pretrained(directory)
    if architecture not in ("bert", "t5"):
        settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"height": 32, "width": 32}}
        (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(directory)
