"""Object detections, computed by a `transformers` detector or read from a file."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.digests import hash_files
from zsvqa_hf.io.hashing import hash_bytes
from zsvqa_hf.io.ids import normalize_id
from zsvqa_hf.io.tables import ROW_NUMBER, read_table
from zsvqa_hf.profiling.cache import compute_cached
from zsvqa_hf.profiling.results import MeasureUnavailableError

Detections = dict[str, float]  # the maximum score of each object class in one image

# Some detectors use PASCAL VOC's names for COCO's classes.
_COCO_NAMES = {
    "aeroplane": "airplane", "diningtable": "dining table", "motorbike": "motorcycle",
    "pottedplant": "potted plant", "sofa": "couch", "tvmonitor": "tv",
}  # fmt: skip
_HEADERS = {
    "image": ["image_id", "image", "file_name"],
    "label": ["label", "category", "category_name", "object", "class", "category_id"],
    "score": ["score", "confidence"],
}


def detect_objects(paths: Sequence[str], detector: str, *, label: str) -> list[Detections]:
    """Detect the objects in each image. Results are cached by the digests of the image and the detector."""
    import torch

    from zsvqa_hf.io.images import open_rgb
    from zsvqa_hf.runtime.devices import get_half_dtype

    pipeline, detector_digest = _load_detector(detector)
    half_dtype = get_half_dtype(pipeline.device)
    keys = [digest.hex() if digest else path for path, digest in zip(paths, hash_files(paths), strict=True)]
    paths_by_key = dict(zip(keys, paths, strict=True))

    def run_detector(uncached_keys: list[str]) -> Iterator[dict[str, Detections]]:
        for key in uncached_keys:
            with torch.autocast(pipeline.device.type, half_dtype, enabled=half_dtype is not None):
                boxes = pipeline(open_rgb(paths_by_key[key]), threshold=0)
            yield {
                key: {
                    _normalize_label(box["label"]): box["score"] for box in sorted(boxes, key=lambda box: box["score"])
                }
            }

    return compute_cached(
        keys, run_detector, fingerprint=["detector", detector_digest, str(half_dtype)], schema=Detections, label=label
    )


def read_detections(path: Path) -> dict[int | str, Detections]:
    """Read each image's detections from COCO's results format, or a table of images, labels and optional scores."""
    detections: dict[int | str, Detections] = defaultdict(dict)
    for row in read_table(path, _HEADERS, optional=["score"]).to_pylist():
        location = f"{path}, row {row[ROW_NUMBER]}"
        if not row["image"]:
            raise ZsvqaError(f"{location}: the image is empty. Fill it in, or remove the row.")
        objects = detections[normalize_id(row["image"])]
        if row["label"]:
            label = normalize_id(row["label"])
            name = _get_coco_name(label, location) if isinstance(label, int) else _normalize_label(label)
            objects[name] = max(objects.get(name, 0), _parse_score(row.get("score", "1") or "", location))
    return dict(detections)


def _normalize_label(label: str) -> str:
    name = " ".join(label.lower().replace("_", " ").split())
    return _COCO_NAMES.get(name, name)


def _get_coco_name(category: int, location: str) -> str:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    if not 0 < category < len(names) or names[category] == "N/A":
        raise ZsvqaError(f"{location}: COCO has no category {category}. Use its ids from 1 to 90, or names in `label`.")
    return names[category]


def _parse_score(text: str, location: str) -> float:
    try:
        score = float(text.replace(",", "."))
    except ValueError:
        score = math.nan
    if not 0 <= score <= 1:
        raise ZsvqaError(f"{location}: the score is {text!r}. Pass a number from 0 to 1.")
    return score


@cache
def _load_detector(detector: str) -> tuple[Any, str]:
    """Return the detector's pipeline, and a digest of its labels, preprocessing and weights."""
    import torch
    import transformers as hf

    from zsvqa_hf.encoders.pretrained import Pretrained, resolve_model_name, translate_load_errors

    hint = "Pass `detector=` an object detector's name or directory, or pass `detections=`."
    try:
        pretrained = Pretrained.open(resolve_model_name(detector), hint=hint)
        model = pretrained.load_frozen(hf.AutoModelForObjectDetection, fp32=True)  # inference uses autocast
        processor = pretrained.load(hf.AutoImageProcessor)
        with translate_load_errors(detector, hint):
            pipeline = hf.pipeline("object-detection", model, image_processor=processor, device=model.device)
    except ZsvqaError as error:
        raise MeasureUnavailableError(str(error)) from None
    settings = f"{model.config.id2label}{processor.to_json_string()}".encode()
    weights = (tensor.cpu().flatten().view(torch.uint8).numpy() for tensor in model.state_dict().values())
    return pipeline, hash_bytes(b"".join([settings, *weights])).hex()
