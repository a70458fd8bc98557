"""The split families, and the configs that they define. Importing this package does not import NumPy."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.registry import Registry
from zsvqa_hf.splits.family import DEFAULT_PARAMETERS, SplitFamily, SplitParameters, SplitSpec

if TYPE_CHECKING:
    from zsvqa_hf.splits.config import SplitConfig

METHOD_VERSION = 3  # increment whenever the same rows and parameters would split differently

# Family names. A family with a single condition has one config, of the same name.
STANDARD, ZERO_SHOT, PAIRED, WORD_FOLD = "standard", "zero_shot", "paired", "word_fold"
DEFAULT_FOLD_COUNT = 6  # as many trainings as three seeds of a pair
COST_FAMILIES = (WORD_FOLD, PAIRED)  # those that measure the cost of unseen words, the more precise first
PAPER_CONFIG = ZERO_SHOT  # the config that the published tables of rare words describe

FAMILIES: Registry[SplitFamily] = Registry(
    "split family",
    {
        STANDARD: "zsvqa_hf.splits.standard:FAMILY",
        ZERO_SHOT: "zsvqa_hf.splits.zero_shot:FAMILY",
        "zero_shot_strict": "zsvqa_hf.splits.strict:FAMILY",
        PAIRED: "zsvqa_hf.splits.paired:FAMILY",
        WORD_FOLD: "zsvqa_hf.splits.folds:FAMILY",
    },
)


def list_specs(parameters: SplitParameters = DEFAULT_PARAMETERS) -> list[SplitSpec]:
    """Return the spec of every config that `parameters` define, ordered by family and then by condition."""
    return [
        SplitSpec(name, parameters, condition)
        for name, family in FAMILIES.items()
        for condition in family.list_conditions(parameters)
    ]


def find_spec(config: str, parameters: SplitParameters = DEFAULT_PARAMETERS) -> SplitSpec | None:
    """Parse a config name into its family and condition.

    Args:
        config: The config name.
        parameters: Copied into the spec. They do not restrict which conditions are recognized.

    Returns:
        The spec, or None if no family defines `config`.
    """
    prefix, _, suffix = config.rpartition("_")
    for spec in (SplitSpec(config, parameters), SplitSpec(prefix, parameters, suffix)):
        if spec.family in FAMILIES and spec.config_name == config and FAMILIES[spec.family].find_config(spec.condition):
            return spec
    return None


def get_conditions(family: str, parameters: SplitParameters = DEFAULT_PARAMETERS) -> dict[str, str]:
    """Return the config name of each condition of `family`, in order.

    Raises:
        ZsvqaError: `family` is not registered.
    """
    conditions = FAMILIES[family].list_conditions(parameters)
    return {condition: SplitSpec(family, parameters, condition).config_name for condition in conditions}


def get_family(config: str) -> str | None:
    """Return the family that defines `config`, or None."""
    return spec.family if (spec := find_spec(config)) else None


def get_unseen_config(config: str) -> str:
    """Return the config of the same family whose training split lacks the held-out words of `config`."""
    spec = find_spec(config)
    if spec is None or (condition := FAMILIES[spec.family].unseen_condition) is None:
        return config
    return SplitSpec(spec.family, spec.parameters, condition).config_name


class _Configs(Mapping[str, "SplitConfig"]):
    """The families' configs by name. Iteration uses the default parameters; lookup accepts any valid condition."""

    def __getitem__(self, name: str) -> "SplitConfig":
        spec = find_spec(name)
        config = FAMILIES[spec.family].find_config(spec.condition) if spec else None
        if config is None:
            raise ZsvqaError(f"There is no config {name!r}. Choose from {', '.join(self)} and {WORD_FOLD}_0, 1, ....")
        return config

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and find_spec(name) is not None

    def __iter__(self) -> Iterator[str]:
        return (spec.config_name for spec in list_specs())

    def __len__(self) -> int:
        return len(list_specs())


CONFIGS: "Mapping[str, SplitConfig]" = _Configs()
