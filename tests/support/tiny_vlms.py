"""Tiny vision-language models with random weights, large enough for a completion to depend on prompt and image."""

import string

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from zsvqa_hf.encoders.pretrained import Pretrained
from zsvqa_hf.vlm.model import Vlm
from zsvqa_hf.vlm.prompting import Generation

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_SIZES = SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
SQUARE = {"size": {"height": 32, "width": 32}}
WORDS = "What what color the is there how many picture Question Answer".split()
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
    "{% if part.type == 'text' %} {{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def build_tokenizer(*special, **named):
    """Byte-level, with one token for a few words."""
    tokens = [*string.printable[:94], "Ġ", "Ċ", *(f"Ġ{word}" for word in WORDS)]  # Ġ is a space, and Ċ a line break
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", bos_token="<s>", extra_special_tokens=named
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def build_text_config(tokenizer):
    ids = {
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": tokenizer.bos_token_id,
    }
    return SIZES | ids | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.3}


def build_smolvlm():
    """Splits an image into tiles by default."""
    tokenizer = build_tokenizer("<image>", "<fake_token_around_image>", "<global-img>")
    image_processor = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(image_processor, tokenizer, 4, TEMPLATE.replace("IMAGE", "<image>"))
    config = hf.Idefics3Config(
        text_config=build_text_config(tokenizer),
        vision_config=VISION_SIZES,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return hf.Idefics3ForConditionalGeneration(config), processor


def build_llava():
    tokenizer = build_tokenizer("<image>")
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE["size"]),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    )
    config = hf.LlavaConfig(
        text_config=hf.LlamaConfig(**build_text_config(tokenizer)),
        vision_config=hf.CLIPVisionConfig(**VISION_SIZES),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return hf.LlavaForConditionalGeneration(config), processor


def build_llava_next():
    """Takes the image sizes as an input, and drops the features of the padding."""
    model, llava_processor = build_llava()
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    image_processor = hf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE["size"], **grids)
    processor = hf.LlavaNextProcessor(
        image_processor, llava_processor.tokenizer, 8, "default", llava_processor.chat_template, "<image>", 1
    )
    parts = {name: getattr(model.config, name) for name in ("text_config", "vision_config", "image_token_index")}
    return hf.LlavaNextForConditionalGeneration(hf.LlavaNextConfig(**parts, **grids)), processor


def _build_qwen(name, vision, processor_name=None, text=None):
    """The number of image tokens depends on the image's shape."""
    special = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
    special["vision_end"] = "<|vision_end|>"
    tokenizer = build_tokenizer(*special.values())
    processor = getattr(hf, f"{processor_name or name}Processor")(
        hf.Qwen2VLImageProcessor(size={"shortest_edge": 256, "longest_edge": 4096}, patch_size=8),
        tokenizer,
        hf.Qwen2VLVideoProcessor() if name.startswith("Qwen2") else hf.Qwen3VLVideoProcessor(),
        chat_template=TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = getattr(hf, f"{name}Config")(
        text_config=build_text_config(tokenizer) | {"rope_parameters": rope, "head_dim": 16} | (text or {}),
        vision_config={"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 8, "initializer_range": 0.3}
        | vision,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(token) for role, token in special.items()},
    )
    return getattr(hf, f"{name}ForConditionalGeneration")(config), processor


def build_qwen2_vl():
    return _build_qwen("Qwen2VL", {"embed_dim": 32})


def build_qwen2_5_vl():
    """The checkpoint sets a repetition penalty."""
    vision = {"out_hidden_size": 32, "intermediate_size": 32, "window_size": 32, "fullatt_block_indexes": [1]}
    model, processor = _build_qwen("Qwen2_5_VL", vision)
    model.generation_config.repetition_penalty = 5.0
    return model, processor


def build_qwen3_5():
    """Has a linear attention layer, and opens a thinking block unless `enable_thinking` is false."""
    text = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    model, processor = _build_qwen("Qwen3_5", {"out_hidden_size": 32, "intermediate_size": 32}, "Qwen3VL", text)
    processor.chat_template = processor.chat_template.replace(
        "{{ turn.role }}:", "{{ turn.role }}:{% if turn.role == 'assistant' %}<think></think>{% endif %}"
    ).replace("assistant:{%", "assistant:<think>{% if enable_thinking is false %}</think>{% endif %}{%")
    return model, processor


def build_llava_sliding():
    """The attention window is longer than a prompt with a short question, and shorter than other prompts."""
    model, processor = build_llava()
    text_config = hf.MistralConfig(**build_text_config(processor.tokenizer), sliding_window=72)
    parts = {name: getattr(model.config, name) for name in ("vision_config", "image_token_index")}
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(text_config=text_config, **parts)), processor


def build_llava_onevision():
    """Splits an image into tiles, on grids that the model's config repeats."""
    tokenizer = build_tokenizer("<image>", "<video>")
    grids = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32], [64, 64]]}
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(**SQUARE, **grids),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    )
    config = hf.LlavaOnevisionConfig(
        text_config=hf.Qwen2Config(**build_text_config(tokenizer)),
        vision_config=hf.SiglipVisionConfig(**VISION_SIZES),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        **grids,
    )
    return hf.LlavaOnevisionForConditionalGeneration(config), processor


def build_internvl():
    """The processor splits an image into tiles, whatever the image processor's setting."""
    tokenizer = build_tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<context>", video_token="<video>"
    )
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(**SQUARE, max_patches=4),
        tokenizer,
        hf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=TEMPLATE.replace("IMAGE", "<context>"),
    )
    config = hf.InternVLConfig(
        text_config=hf.Qwen2Config(**build_text_config(tokenizer)),
        vision_config=VISION_SIZES,
        image_token_id=tokenizer.convert_tokens_to_ids("<context>"),
        tie_word_embeddings=False,
    )
    return hf.InternVLForConditionalGeneration(config), processor


def build_florence2():
    """An encoder-decoder model whose checkpoint forces the first and the last token."""
    tokenizer = build_tokenizer(image_token="<image>")
    image_processor = hf.CLIPImageProcessor(**SQUARE, do_center_crop=False)
    image_processor.image_seq_length = 17
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    ids["decoder_start_token_id"] = tokenizer.eos_token_id
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    text = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    vision = {"depths": 1, "patch_size": 8, "patch_stride": 8, "patch_padding": 0, "patch_prenorm": False}
    vision |= {"embed_dim": 32, "num_heads": 2, "num_groups": 2}
    config = hf.Florence2Config(
        text_config=hf.BartConfig(**text, **ids, d_model=32, vocab_size=len(tokenizer), dropout=0.0, init_std=0.3),
        vision_config={name: [value] for name, value in vision.items()}
        | {"projection_dim": 32, "window_size": 4, "drop_path_rate": 0.0, "initializer_range": 0.3},
        image_token_id=tokenizer.image_token_id,
    )
    model = hf.Florence2ForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        **ids, forced_bos_token_id=tokenizer.bos_token_id, forced_eos_token_id=tokenizer.eos_token_id
    )
    return model, hf.Florence2Processor(image_processor, tokenizer)


def build_qwen3_vl():
    """The vision tower also feeds the first layers of the text model."""
    return _build_qwen("Qwen3VL", {"out_hidden_size": 32, "intermediate_size": 32, "deepstack_visual_indexes": [0, 1]})


def build_gemma3():
    """Takes the image features as one tensor, and marks the image tokens for bidirectional attention."""
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
    tokenizer = build_tokenizer(**special)
    template = TEMPLATE.replace("IMAGE", "<start_of_image>")
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(**SQUARE), tokenizer, template, image_seq_length=4)
    config = hf.Gemma3Config(
        text_config=build_text_config(tokenizer) | {"head_dim": 16, "tie_word_embeddings": False},
        vision_config=VISION_SIZES,
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in special.items()},
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model, processor


def build_paligemma():
    """Has no chat template, and attends bidirectionally over the prompt."""
    tokenizer = build_tokenizer("<image>")
    processor = hf.PaliGemmaProcessor(hf.SiglipImageProcessor(**SQUARE, image_seq_length=16), tokenizer)
    config = hf.PaliGemmaConfig(
        text_config=build_text_config(tokenizer) | {"model_type": "gemma", "head_dim": 16},
        vision_config=VISION_SIZES,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        projection_dim=32,
        hidden_size=32,
    )
    return hf.PaliGemmaForConditionalGeneration(config), processor


def _build_blip(model_class):
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    text = SIZES | {"pad_token_id": 0, "bos_token_id": 4, "sep_token_id": 3, "vocab_size": len(tokenizer)}
    config = hf.BlipConfig(
        text_config=text | {"initializer_range": 0.5}, vision_config=VISION_SIZES, initializer_range=0.5
    )
    return model_class(config), hf.BlipProcessor(hf.BlipImageProcessor(**SQUARE), tokenizer)


def build_blip():
    """Has no chat template, and continues its input text."""
    return _build_blip(hf.BlipForConditionalGeneration)


def build_blip_vqa():
    return _build_blip(hf.BlipForQuestionAnswering)


def build_blip_retrieval():
    return _build_blip(hf.BlipForImageTextRetrieval)


def build_pix2struct(is_vqa=False):
    """An encoder-decoder model. With `is_vqa`, the question is rendered onto the image."""
    tokenizer = build_tokenizer()
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    small = {"hidden_size": 32, "d_kv": 16, "d_ff": 32}
    config = hf.Pix2StructConfig(
        text_config=small | ids | {"num_layers": 1, "num_heads": 2, "vocab_size": len(tokenizer)},
        vision_config=small | {"num_hidden_layers": 1, "num_attention_heads": 2},
        is_vqa=is_vqa,
    )
    config.decoder_start_token_id = config.text_config.decoder_start_token_id = tokenizer.pad_token_id
    image_processor = hf.Pix2StructImageProcessor(max_patches=16, is_vqa=is_vqa)
    model = hf.Pix2StructForConditionalGeneration(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    return model, hf.Pix2StructProcessor(image_processor, tokenizer)


def build_pix2struct_vqa():
    return build_pix2struct(is_vqa=True)


def save_vlm(directory, architecture):
    torch.manual_seed(0)
    for part in globals()[f"build_{architecture}"]():
        part.save_pretrained(directory)
    return str(directory)


def load_vlm(name, **options):
    generation = Generation(**{"prompt": "{question}", "max_new_tokens": 5} | options)
    return Vlm(Pretrained.open(name, hint=""), generation, fp32=True)
