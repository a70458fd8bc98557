"""The model and the seed in the path of a predictions file that has no metadata."""

import re
from pathlib import Path

from zsvqa_hf.splits import CONFIGS, WORD_FOLD

_CONFIG_NAMES = sorted({*CONFIGS, *(CONFIGS[name].label for name in CONFIGS)}, key=len, reverse=True)
_CONFIG_ALTERNATIVES = re.sub("[-_]", "[-_]?", "|".join([rf"{WORD_FOLD}_\d+", *_CONFIG_NAMES]))
_CONFIG_PATTERN = re.compile(rf"[-_. ]*(?:{_CONFIG_ALTERNATIVES})(?![a-z])", re.IGNORECASE)
_SEED_PATTERN = re.compile(r"[-_. ]*(?<![a-z])seed[-_=]?(\d+)", re.IGNORECASE)


def parse_model_name(path: Path) -> str | None:
    """Return the file's name, or else the nearest directory's, without its config and seed."""
    names = map(strip_config_and_seed, (path.stem, *(parent.name for parent in path.resolve().parents[:3])))
    return next((name for name in names if name not in ("", "predictions")), None)


def parse_seed(path: Path) -> int | None:
    """Return the last seed number in the final four components of `path`."""
    matches = _SEED_PATTERN.findall("/".join(path.resolve().parts[-4:]))
    return int(matches[-1]) if matches else None


def strip_config_and_seed(name: str) -> str:
    """Map both blip_standard and blip_zero_shot_seed1 to blip."""
    return _SEED_PATTERN.sub("", _CONFIG_PATTERN.sub("", name)).strip("-_. ")
