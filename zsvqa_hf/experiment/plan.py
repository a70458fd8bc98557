"""Resolving an `ExperimentSpec` into the models and configs to train."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from zsvqa_hf.dataset.layout import MANIFEST_NAME
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.models import MODELS, find_recipe, open_recipe
from zsvqa_hf.models.recipe import Recipe
from zsvqa_hf.runtime.ranks import is_main_process
from zsvqa_hf.specs.base import to_list
from zsvqa_hf.specs.training import (
    PAPER_MODELS,
    ExecutionSpec,
    ExperimentSpec,
    ModelOptions,
    ModelSpec,
    OptimizationOptions,
)
from zsvqa_hf.splits import (
    CONFIGS,
    COST_FAMILIES,
    DEFAULT_FOLD_COUNT,
    FAMILIES,
    STANDARD,
    WORD_FOLD,
    ZERO_SHOT,
    get_conditions,
    get_family,
)
from zsvqa_hf.splits.family import SplitParameters

logger = logging.getLogger(__name__)

# The demo must finish in a minute on a CPU, so it has two models. The LSTM, on request, omits VGG-19 (575 MB).
_DEMO_MODELS = ("bow_resnet", "bow")
_DEMO_OPTIONS: dict[str, dict[str, Any]] = {"lstm_vgg": {"image_encoder": "resnet18", "epochs": 5}}
_MAX_NAME_LENGTH = 100
_VLM_EXECUTION_OPTIONS = {"gradient_accumulation", "gradient_checkpointing"}


@dataclass(frozen=True)
class PlannedModel:
    """One model variant of an experiment."""

    directory_name: str
    spec: ModelSpec  # with the experiment's options that apply to the model
    recipe: type[Recipe]


def plan_models(spec: ExperimentSpec) -> list[PlannedModel]:
    """Distribute the experiment's options over its distinct model variants, and locate their pretrained files.

    Raises:
        ZsvqaError: A model or one of its files cannot be found, an option applies to none of the models, or names and
            variants do not correspond one to one.
    """
    is_demo = spec.is_built_in("demo")
    overrides = spec.get_overrides(ModelOptions, ExecutionSpec)
    models: list[Any] = to_list(spec.models or (_DEMO_MODELS if is_demo else PAPER_MODELS))
    variants = [model if isinstance(model, ModelSpec) else ModelSpec(model) for model in models]
    recipes = [find_recipe(variant.model) for variant in variants]
    has_vlm = any(recipe.model_type == "vlm" for recipe, _ in recipes)
    planned: dict[str, PlannedModel] = {}
    unused = overrides.keys() - {"image_encoder"}
    for variant, (recipe, name) in zip(variants, recipes, strict=True):
        shared = {key: value for key, value in overrides.items() if _is_applicable(key, recipe, name, has_vlm)}
        unused -= shared.keys()
        defaults = _DEMO_OPTIONS.get(name, {}) if is_demo and recipe.model_type is None else {}
        options = defaults | shared | variant.get_overrides(ModelOptions, ExecutionSpec)
        if constructor_options := {**shared.get("model_options", {}), **(variant.model_options or {})}:
            options["model_options"] = constructor_options
        resolved = ModelSpec(variant.model, name=variant.name, **options)
        # Opening a recipe locates its frozen models, which do not depend on the data.
        opened = open_recipe(resolved, STANDARD, seed=0, row_count=1)
        digest = hash_json(opened.spec.fingerprint, opened.get_fingerprints(), resolved.epochs, resolved.batch_size)
        model = planned.setdefault(digest, PlannedModel(_make_directory_name(resolved, name), resolved, recipe))
        if model.spec.name != variant.name:
            raise ZsvqaError(f"{model.spec.name or name} and {variant.name or name} are the same variant. Remove one.")
    if unused:
        raise ZsvqaError(f"`{min(unused)}=` applies to none of the models. Omit it.")
    for name, count in Counter(model.spec.name for model in planned.values() if model.spec.name).items():
        if count > 1:
            raise ZsvqaError(f"{count} different variants have the name {name!r}. Give each its own.")
    return _disambiguate_names(planned)


def _is_applicable(option: str, recipe: type[Recipe], name: str, has_vlm: bool) -> bool:
    if option == "image_encoder":  # open_vocab needs another kind of encoder than the timm models that these share
        return name in PAPER_MODELS or recipe.model_type == "custom"
    if option in _VLM_EXECUTION_OPTIONS:  # micro-batches that a VLM needs would only slow the small models beside it
        return recipe.model_type == "vlm" or (option == "gradient_accumulation" and not has_vlm)
    shared = {field.name for group in (OptimizationOptions, ExecutionSpec) for field in group.iter_fields()}
    return option in shared or option in recipe.options


def _make_directory_name(spec: ModelSpec, model: str) -> str:
    """Return a name that is valid on every file system: the variant's, or the model's with a digest of its options."""
    name = spec.name or (Path(model).name if Path(model).is_absolute() else model.replace("/", "--"))
    name = re.sub(r"[^\w.-]|^\.|\.$|-(?=seed\d+$)", "_", name)[:_MAX_NAME_LENGTH]
    return f"{name}-{hash_json(spec.model_options)[:8]}" if spec.model_options and not spec.name else name


def _disambiguate_names(models_by_digest: dict[str, PlannedModel]) -> list[PlannedModel]:
    """Append its digest to each directory name that another variant has too, or that belongs to a built-in model."""
    counts = Counter(model.directory_name.casefold() for model in models_by_digest.values())
    models = []
    for digest, model in models_by_digest.items():
        name = model.directory_name.casefold()
        is_ambiguous = counts[name] > 1 or (name in MODELS and MODELS[name] is not model.recipe)
        models.append(replace(model, directory_name=f"{model.directory_name}-{digest[:8]}") if is_ambiguous else model)
    return models


def validate_configs(spec: ExperimentSpec) -> list[str]:
    """Return the distinct configs and split families that were requested. An unknown name raises `ZsvqaError`."""
    names = list(dict.fromkeys(name.lower() for name in spec.configs or ()))
    for name in names:
        if name not in FAMILIES:
            CONFIGS[name]
    return names


def resolve_fold_count(spec: ExperimentSpec, requested: list[str], data_directory: Path) -> int | None:
    """Return the number of word folds to build. None keeps those that `data_directory` has, if any."""
    needs_folds = not requested or any(WORD_FOLD in (name, get_family(name)) for name in requested)
    if spec.folds or not needs_folds:
        return spec.folds
    has_manifest = (data_directory / MANIFEST_NAME).is_file()
    return (has_manifest and Prepared.open(data_directory).manifest.settings.fold_count) or DEFAULT_FOLD_COUNT


def resolve_configs(prepared: Prepared, requested: list[str]) -> list[str]:
    """Return the requested configs, which the dataset must contain, or else the default configs that it contains."""
    parameters = SplitParameters(fold_count=prepared.manifest.settings.fold_count)

    def expand_families(names: Sequence[str]) -> list[str]:
        groups = (get_conditions(name, parameters).values() if name in FAMILIES else [name] for name in names)
        return list(dict.fromkeys(chain(*groups)))

    if requested:
        for config in (configs := expand_families(requested)):
            prepared.get_config(config)
        return configs
    cost_family = next(filter(prepared.list_family_configs, COST_FAMILIES), WORD_FOLD)
    for name in (STANDARD, ZERO_SHOT, WORD_FOLD):
        if (reason := prepared.manifest.unavailable.get(expand_families([name])[0])) and is_main_process():
            logger.warning("Skipping %s. %s", name, reason)
    return [config for config in expand_families([STANDARD, ZERO_SHOT, cost_family]) if config in prepared.configs]
