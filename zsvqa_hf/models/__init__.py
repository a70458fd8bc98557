"""The registry of built-in models, and the lookup of any model's recipe. Needs no torch."""

import re
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.registry import Registry
from zsvqa_hf.runs import RunSpec
from zsvqa_hf.specs.training import Model, ModelOptions, ModelSpec

if TYPE_CHECKING:
    from zsvqa_hf.models.recipe import Recipe

MODELS: "Registry[type[Recipe]]" = Registry(
    "model",
    {
        "lstm_vgg": "zsvqa_hf.models.lstm:LstmRecipe",
        "bow_resnet": "zsvqa_hf.models.linear:BagAndImageRecipe",
        "bow": "zsvqa_hf.models.linear:BagRecipe",
        "img": "zsvqa_hf.models.linear:ImageRecipe",
        "open_vocab": "zsvqa_hf.models.open_vocab.recipe:OpenVocabRecipe",
    },
)

_VLM_RECIPE = "zsvqa_hf.models.vlm:VlmRecipe"
_CLASS_REFERENCE = re.compile(r".+:[^\W\d]\w*")


def find_recipe(model: Model) -> "tuple[type[Recipe], str]":
    """Return the recipe class of `model`, and the model name that its runs record.

    Raises:
        ZsvqaError: `model` is unknown, or its class cannot be imported.
    """
    if isinstance(model, type) or _CLASS_REFERENCE.fullmatch(str(model)):
        from zsvqa_hf.models.custom.recipe import create_custom_recipe

        recipe = create_custom_recipe(model)
        return recipe, recipe.network_class.__name__
    if (name := str(model)).lower() in MODELS:
        return MODELS[name.lower()], name.lower()
    if name.endswith(".py"):
        raise ZsvqaError(f"{name} names no class. Pass it as {name}:ClassName.")
    if "/" in name or Path(name).is_dir():
        from zsvqa_hf.encoders.pretrained import resolve_model_name

        return resolve_name(_VLM_RECIPE), resolve_model_name(name)
    raise ZsvqaError(
        f"There is no model {name!r}. Choose from {', '.join(MODELS)}, or pass FILE.py:Class for your own, "
        "or an image-text-to-text model as OWNER/NAME or its directory."
    )


def resolve_run_spec(model: ModelSpec, config: str, seed: int, row_count: int) -> RunSpec:
    """Resolve the model's name and fill in its defaults.

    Args:
        model: The model and the options that the user gave.
        config: The config to train on.
        seed: The training seed.
        row_count: The number of training rows, on which some defaults depend.

    Raises:
        ZsvqaError: The model is unknown, or an option does not apply to it.
    """
    from zsvqa_hf.encoders.pretrained import resolve_model_name

    recipe, name = find_recipe(model.model)
    supported = {"epochs", "batch_size", "learning_rate", "image_encoder", *recipe.options}
    if unsupported := model.get_overrides(ModelOptions).keys() - supported:
        raise ZsvqaError(f"`{min(unsupported)}=` does not apply to {name}. Omit it, or choose another `model=`.")
    return RunSpec(
        model=name,
        model_type=recipe.model_type,
        config=config,
        seed=seed,
        epochs=model.epochs or recipe.get_default_epochs(row_count),
        batch_size=model.batch_size or recipe.get_default_batch_size(row_count),
        learning_rate=model.learning_rate or recipe.learning_rate,
        image_encoder=recipe.image_encoder and resolve_model_name(model.image_encoder or recipe.image_encoder),
        options=recipe.resolve_options(model),
    )


def open_recipe(model: ModelSpec, config: str, seed: int, row_count: int, *, fp32: bool = False) -> "Recipe":
    """Return the recipe of `resolve_run_spec`'s result. It has located the files of its frozen models."""
    return find_recipe(model.model)[0](resolve_run_spec(model, config, seed, row_count), fp32=fp32)


def find_run_recipe(spec: RunSpec, code: Model | None) -> "type[Recipe]":
    """Return the recipe class of a stored run. Only `code`, never the run, selects code to execute.

    Raises:
        ZsvqaError: `code` is missing for a custom model, or is passed for another model.
    """
    if spec.model_type != "custom":
        if code is not None:
            raise ZsvqaError(f"{spec.model} is not a custom model. Omit `code=`.")
        return resolve_name(_VLM_RECIPE) if spec.model_type == "vlm" else MODELS[spec.model]
    if code is None:
        raise ZsvqaError(f"This run is of your own class {spec.model}. Name it with `code='FILE.py:Class'`.")
    from zsvqa_hf.models.custom.recipe import create_custom_recipe

    return create_custom_recipe(code)
