"""The options of `train` and `run`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, TypeAlias

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import StrPath
from zsvqa_hf.specs.base import COUNT, FINITE, POSITIVE, SEED, Bounds, Option, Spec, to_list
from zsvqa_hf.specs.dataset import DATA_HELP, Data, ImageOptions, OutputOptions, SourceSpec, SplitOptions

Model: TypeAlias = StrPath | type  # a built-in name, FILE.py:Class, MODULE:Class, a class, or a VLM's name or directory

PAPER_MODELS = ("lstm_vgg", "bow_resnet", "bow", "img")
DEFAULT_MAX_NEW_TOKENS = 16  # fits a short sentence, from which lenient matching extracts the answer
DEFAULT_LORA_RANK = 16

_MODEL_HELP = f"{', '.join(PAPER_MODELS)}, open_vocab, your own class as FILE.py:Class, or a VLM's name or directory"


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Spec):
    """How a vision-language model is prompted. None selects the default."""

    prompt: Annotated[str | None, Option("VLM: the prompt, which must contain {question}.", "TEXT")] = None
    max_new_tokens: Annotated[
        int | None, Option(f"VLM: the maximum length of a completion. Default: {DEFAULT_MAX_NEW_TOKENS}.", "N", COUNT)
    ] = None
    processor_options: Annotated[
        Mapping[str, Any] | None,
        Option(
            "VLM: an option of its processor, such as do_image_splitting=false.",
            "NAME=VALUE",
            flags=("--processor-option",),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class OptimizationOptions(Spec):
    """The hyperparameters of every model. None selects the model's default for the size of the data."""

    epochs: Annotated[int | None, Option("The number of epochs. A finished run resumes to more.", "N", COUNT)] = None
    batch_size: Annotated[int | None, Option("The global batch size, over all processes.", "N", COUNT)] = None
    learning_rate: Annotated[float | None, Option("The initial learning rate.", "RATE", POSITIVE)] = None


@dataclass(frozen=True, kw_only=True)
class ModelOptions(GenerationOptions, OptimizationOptions):
    """The options that change a trained model, and are therefore part of a run's fingerprint."""

    model_options: Annotated[
        Mapping[str, Any] | None,
        Option("Your own class: a keyword argument of its constructor.", "NAME=VALUE", flags=("--model-option",)),
    ] = None
    image_encoder: Annotated[
        StrPath | None, Option("The frozen image encoder: resnet18, vgg19, a Hub model or a directory.", "NAME")
    ] = None
    text_encoder: Annotated[StrPath | None, Option("open_vocab: a transformers text encoder.", "NAME")] = None
    language_model: Annotated[StrPath | None, Option("open_vocab: an encoder-decoder model, such as T5.", "NAME")] = (
        None
    )
    answers: Annotated[
        StrPath | None,
        Option("open_vocab and your own class: candidate answers, or all for those of the whole dataset.", "FILE|all"),
    ] = None
    unseen_bias: Annotated[
        float | None, Option("open_vocab: the logit bias of answers that training lacks.", "LOGITS", FINITE)
    ] = None
    lora_rank: Annotated[int | None, Option(f"VLM: the LoRA rank. Default: {DEFAULT_LORA_RANK}.", "N", COUNT)] = None


@dataclass(frozen=True, kw_only=True)
class ExecutionSpec(Spec):
    """How training is executed. Unlike `ModelOptions`, these may change when a run resumes."""

    log_with: Annotated[
        str | Sequence[str], Option("An Accelerate tracker, such as tensorboard.", "TRACKER", repeatable=True)
    ] = ()
    checkpoint_seconds: Annotated[
        float, Option("The interval between checkpoints.", "N", Bounds("a number from 0", lambda value: value >= 0))
    ] = 30
    overwrite: Annotated[bool, Option("Replace a stored run that cannot be reused, instead of raising.")] = False
    fp32: Annotated[bool, Option("Train without mixed precision.")] = False
    gradient_accumulation: Annotated[int, Option("Split each batch into N micro-batches.", "N", COUNT)] = 1
    gradient_checkpointing: Annotated[bool, Option("VLM: recompute activations, to use less memory.")] = False
    cuda_graphs: Annotated[bool | None, Option("Replay steps from CUDA graphs. Default: where supported.")] = None
    gpu_decoding: Annotated[bool | None, Option("Decode JPEGs on the GPU. Default: where supported.")] = None


@dataclass(frozen=True)
class ModelSpec(ExecutionSpec, ModelOptions):
    """One variant of a model, for `run(models=[...])`. It is also a `[[models]]` table of an experiment file.

    Every other keyword of `train`, such as `learning_rate`, is accepted too, and overrides the experiment's value.

    Attributes:
        model: A built-in name, your own class, FILE.py:Class, or a VLM's name or directory.
        name: The variant's name in tables and run directories. Default: the model's name with its options.
        options: Keyword arguments for the constructor of your own class.
    """

    model: Annotated[Model, Option(f"{_MODEL_HELP}.")]
    _: KW_ONLY
    name: Annotated[str | None, Option("The variant's name in tables and run directories.")] = None
    options: Annotated[Mapping[str, Any] | None, Option("Keyword arguments for the constructor.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.options:
            object.__setattr__(self, "model_options", {**(self.model_options or {}), **self.options})


@dataclass(frozen=True)
class TrainSpec(ExecutionSpec, ModelOptions):
    """The parameters of `train`."""

    data: Annotated[Data, Option(DATA_HELP, "PREPARED")]
    config: Annotated[str, Option("The config to train on, such as standard or zero_shot.", "NAME")]
    model: Annotated[Model, Option(f"{_MODEL_HELP}.", "NAME")]
    output: Annotated[StrPath, Option("The run directory. An interrupted run in it resumes.", "RUN")]
    _: KW_ONLY
    seed: Annotated[int, Option("The seed of the initial weights, the data order and dropout.", "N", SEED)] = 0

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec(self.model, **self.get_values(ModelOptions))


@dataclass(frozen=True, kw_only=True)
class ExperimentSpec(ExecutionSpec, ModelOptions, SplitOptions, ImageOptions, OutputOptions, SourceSpec):
    """The parameters of `run`."""

    experiment: Annotated[
        StrPath | None, Option("A TOML file with these options and model variants. Other options override it.", "FILE")
    ] = None
    models: Annotated[
        Model | ModelSpec | Sequence[Model | ModelSpec] | None,
        Option(
            f"Any of {_MODEL_HELP}. Default: the first four; for demo, bow_resnet and bow.",
            "NAME",
            comma_separated=True,
        ),
    ] = None
    configs: Annotated[
        str | Sequence[str] | None,
        Option(
            "Configs, or the families word_fold and paired. Default: standard, zero_shot and word_fold.",
            "NAME",
            comma_separated=True,
        ),
    ] = None
    seeds: Annotated[
        Iterable[int] | None, Option("Train every model once with each seed. Default: 0.", "N", comma_separated=True)
    ] = None
    seed: Annotated[int | None, Option("A single training seed.", "N", SEED)] = None
    split_seed: Annotated[int | None, Option("The seed of the split. Default: 0.", "N")] = None

    def __post_init__(self) -> None:
        if self.experiment:
            return  # the spec is validated once it is merged with the file
        super().__post_init__()
        if self.seeds is not None and self.seed is not None:
            raise ZsvqaError("Pass `seeds=` or `seed=`, not both.")
        for name in ("models", "configs", "seeds"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(to_list(values)))  # an iterator can be read only once
                if not getattr(self, name):
                    raise ZsvqaError(f"`{name}=` is empty. Pass at least one value.")
        for seed in self.seeds or ():
            SEED.validate("seeds", seed)

    @property
    def training_seeds(self) -> list[int]:
        return list(dict.fromkeys(map(int, self.seeds or [self.seed or 0])))
