"""Dataset cards, whose metadata lets `datasets` load a directory without this package."""

import re
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import yaml

from zsvqa_hf.dataset.layout import EXPORT_IMAGES
from zsvqa_hf.dataset.manifest import Manifest
from zsvqa_hf.dataset.migrations import reword_card_notes
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.dataset.splitting import list_text_columns
from zsvqa_hf.io.files import write_bytes
from zsvqa_hf.splits import CONFIGS, PAPER_CONFIG, STANDARD

_CARD_NAME = "README.md"
_LOADING_KEYS = ("configs", "dataset_info")

# Paragraphs of a prepared card are recognized by their text. If one is reworded, existing cards keep both versions.
_METHOD = """\
`zero_shot` follows Zekrallah, Hassanin and Mahmoud, "Zero-Shot Visual Question Answering based on DataSet
Redistribution". They published neither code nor split, so these are not their exact rows. In the zero-shot configs,
training shares no image with validation or test, and `held_out_words` lists each row's new words."""
_TDIUC_CREDIT = """\
The questions and answers are TDIUC's, by Kushal Kafle and Christopher Kanan ("An Analysis of Visual Question
Answering Algorithms", 2017), under CC BY 4.0. The images are from COCO and Visual Genome and keep their own terms."""
_OTHER_CREDIT = "The questions, answers and images keep the licence and credit of their source."
_JOIN = """\
Each image is stored once, in the `images` config. Join it on `image_id`:

```python
images = load_dataset("REPOSITORY", "images", split="train")
row_index = {image_id: n for n, image_id in enumerate(images["image_id"])}
image = images[row_index[dataset["test"][0]["image_id"]]]["image"]
```"""
_EXPORT_USAGE = f"""\
A downloaded copy serves as `--data` in every command of zsvqa-hf. It also contains an lmms-eval task for each config:
`lmms-eval --model ... --include_path DIRECTORY/lmms-eval --tasks zsvqa_{PAPER_CONFIG}`

The metric is included too: `evaluate.load("DIRECTORY/metrics/mean_per_type")` works without zsvqa-hf."""
_IMAGE_FEATURE = {"name": "image", "dtype": {"image": {"mode": "RGB"}}}


@dataclass(frozen=True)
class _Card:
    header: dict[str, Any]
    paragraphs: list[str]
    comments: str = ""  # lines of the header

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a card. A header that is not a YAML mapping is treated as text."""
        from huggingface_hub import DatasetCard

        header, comments = {}, ""
        if text.startswith("---\n"):
            with suppress(yaml.YAMLError, ValueError, TypeError):
                card = DatasetCard(text)
                values = card.data.to_dict()
                header_lines = text.removesuffix(card.text).splitlines(keepends=True)
                header, text = values, card.text
                comments = "".join(line for line in header_lines if line.startswith("#"))  # `DatasetCard` drops them
        return cls(header, [part.strip("\n") for part in text.split("\n\n") if part.strip()], comments)

    def format_text(self) -> str:
        from huggingface_hub import DatasetCardData

        header = DatasetCardData(**self.header).to_yaml(original_order=list(self.header))
        return "\n\n".join([f"---\n{self.comments}{header}\n---", *self.paragraphs]) + "\n"

    def merge_edits(self, edited: Self, original: Self) -> Self:
        """Apply the differences between `edited` and `original`, except in the entries of generated configs."""
        header = self.header | {key: value for key, value in edited.header.items() if value != original.header.get(key)}
        for key in _LOADING_KEYS:
            entries = header[key] if isinstance(header[key], list) else []
            header[key] = self.header[key] + [
                entry for entry in entries if isinstance(entry, dict) and entry.get("config_name") not in CONFIGS
            ]
        generated_mask = [paragraph in original.paragraphs + self.paragraphs for paragraph in edited.paragraphs]
        start = generated_mask.index(True) if any(generated_mask) else len(generated_mask)
        later = [
            text
            for text, is_generated in zip(edited.paragraphs[start:], generated_mask[start:], strict=True)
            if not is_generated
        ]
        has_title = any(text.startswith("# ") for text in edited.paragraphs[:start])
        return type(self)(header, edited.paragraphs[:start] + self.paragraphs[has_title:] + later, edited.comments)


def write_prepared_card(root: Path, manifest: Manifest, schema: pa.Schema, replaced: Manifest | None) -> None:
    """Write a prepared directory's card. The user's edits to the card of the `replaced` manifest are preserved."""
    card, path = _build_prepared_card(manifest, schema), root / _CARD_NAME
    original = _build_prepared_card(replaced or manifest, schema)
    # Bytes that are not UTF-8 are preserved.
    text = reword_card_notes(path.read_text("utf-8-sig", "surrogateescape")) if path.is_file() else ""
    if not original.format_text().startswith(text):
        card = card.merge_edits(_Card.parse(text), original)
    write_bytes(path, card.format_text().encode(errors="surrogateescape"))


def has_card(prepared: Prepared) -> bool:
    """Whether the card exists and references the data directory of every config."""
    path, manifest = prepared.root / _CARD_NAME, prepared.manifest
    text = path.read_bytes() if path.is_file() else b""
    return all(f"{manifest.data_dir}/{config}/".encode() in text for config in manifest.configs)


def _build_prepared_card(manifest: Manifest, schema: pa.Schema) -> _Card:
    about_images = (
        "`image` holds paths on this machine. If the images move, run `zsvqa prepare FOLDER --images DIR`."
        if manifest.has_images
        else "`image` is empty. Attach the images with `zsvqa prepare FOLDER --images DIR`."
    )
    header = _build_header(manifest, schema, lambda config, split: f"{manifest.data_dir}/{config}/{split}.parquet")
    for info in header["dataset_info"]:
        info["features"].insert(2, deepcopy(_IMAGE_FEATURE))  # a shared object would become a YAML alias
    return _build_card(manifest, header, "FOLDER", about_images)


def format_export_card(manifest: Manifest, schema: pa.Schema, images_digest: str | None) -> str:
    """Return an export's card. `images_digest` is None if it has no images."""
    header = _build_header(manifest, schema, lambda config, split: f"{config}/{split}.parquet")
    about_images = "The images are not included. `image_id` names each row's image."
    if images_digest:
        about_images, files = _JOIN, [{"split": "train", "path": f"{EXPORT_IMAGES}/*.parquet"}]
        features = [_build_feature("image_id", schema), _IMAGE_FEATURE]
        header["configs"].append(_build_config_entry(EXPORT_IMAGES, images_digest, files))
        header["dataset_info"].append({"config_name": EXPORT_IMAGES, "features": features})
    return _build_card(manifest, header, "REPOSITORY", f"{about_images}\n\n{_EXPORT_USAGE}").format_text()


def _build_config_entry(name: str, fingerprint: str, files: list[dict[str, str]]) -> dict[str, Any]:
    """`datasets` keys its cache on a directory's name and this entry, so the entry must change with the rows."""
    return {
        "config_name": name,
        "default": name == STANDARD,
        "description": f"fingerprint {fingerprint}",
        "data_files": files,
    }


def _build_feature(name: str, schema: pa.Schema) -> dict[str, Any]:
    if name.endswith("_id"):
        return {"name": name, "dtype": str(schema.field(name).type)}
    return {"name": name, "sequence" if name == "answers" or name.endswith("_words") else "dtype": "string"}


def _build_header(manifest: Manifest, schema: pa.Schema, path: Callable[[str, str], str]) -> dict[str, Any]:
    def list_features(config: str) -> list[dict[str, Any]]:
        columns = list_text_columns(several_references=manifest.several_references, config=config)
        return [_build_feature(name, schema) for name in columns]

    return {
        "pretty_name": f"{manifest.source.name}, split for zero-shot VQA",
        "language": [manifest.language],
        **({"license": "cc-by-4.0"} if manifest.source.full_tdiuc else {}),
        "task_categories": ["visual-question-answering"],
        "tags": ["zero-shot", "synthetic"] if manifest.source.synthetic else ["zero-shot"],
        "configs": [
            _build_config_entry(
                name, record.fingerprint, [{"split": split, "path": path(name, split)} for split in record.rows]
            )
            for name, record in manifest.configs.items()
        ],
        "dataset_info": [{"config_name": name, "features": list_features(name)} for name in manifest.configs],
    }


def _build_card(manifest: Manifest, header: dict[str, Any], location: str, about_images: str) -> _Card:
    counts = [
        f"| `{config}` | "
        + " | ".join(f"{record.rows[s]:,}" if s in record.rows else "" for s in ("train", "validation", "test"))
        + f" | `{record.fingerprint}` | {CONFIGS[config].description} |"
        for config, record in manifest.configs.items()
    ]
    settings = manifest.settings
    thresholds = settings.thresholds if isinstance(settings.thresholds, str) else "custom"
    parts = [
        f"# {_escape_markup(header['pretty_name'])}",
        *(f"**{_escape_markup(note) if note in manifest.source.notes else note}**" for note in manifest.list_notes()),
        f'```python\nfrom datasets import load_dataset\n\ndataset = load_dataset("{location}", "{PAPER_CONFIG}")\n```',
        "\n".join(["| config | train | validation | test | fingerprint | what it is |", "| --- " * 6 + "|", *counts]),
        about_images,
        _METHOD,
        f"Made by zsvqa-hf {_escape_markup(manifest.versions['zsvqa-hf'])} with seed {settings.seed}, {thresholds} "
        f"thresholds and {_escape_markup(settings.spacy_model)}. "
        "The manifest lists each type's threshold and held-out words.",
        *([] if manifest.source.synthetic else [_TDIUC_CREDIT if manifest.source.full_tdiuc else _OTHER_CREDIT]),
    ]
    return _Card(header, "\n\n".join(parts).split("\n\n"))


def _escape_markup(text: str) -> str:
    """Escape the characters that have a meaning in Markdown or HTML."""
    return re.sub(r"[^\w ,.-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)
