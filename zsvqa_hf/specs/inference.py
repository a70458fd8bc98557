"""The options of `predict` and `ask`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from zsvqa_hf.io.files import StrPath
from zsvqa_hf.specs.base import COUNT, POSITIVE, Option, Spec
from zsvqa_hf.specs.dataset import DATA_HELP, Data
from zsvqa_hf.specs.scoring import SampleOptions
from zsvqa_hf.specs.training import GenerationOptions, Model

if TYPE_CHECKING:
    from zsvqa_hf.io.images import ImageInput
    from zsvqa_hf.scoring import Sample
    from zsvqa_hf.vlm.prompting import Generation

DEFAULT_TIMEOUT = 600  # seconds

_CODE = Option("The class of a run of your own model. A run never names the code to execute.", "FILE.py:Class")


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Spec):
    """The options that apply only with `server`."""

    api_key_env: Annotated[
        str | None,
        Option(
            "Server: the environment variable that contains its API key. Default: OPENAI_API_KEY for OpenAI's own "
            "address, and no key for any other.",
            "NAME",
        ),
    ] = None
    request_options: Annotated[
        Mapping[str, Any] | None,
        Option(
            "Server: a field of each request, such as reasoning_effort=low. The value null removes a field.",
            "NAME=JSON",
            flags=("--request-option",),
        ),
    ] = None
    timeout: Annotated[
        float | None,
        Option(f"Server: the time limit of each attempt. Default: {DEFAULT_TIMEOUT}.", "SECONDS", POSITIVE),
    ] = None
    allow_server_change: Annotated[
        bool, Option("Server: resume a job that began at another address, which served the same model.")
    ] = False


@dataclass(frozen=True)
class PredictSpec(ServerOptions, GenerationOptions, SampleOptions):
    """The parameters of `predict`."""

    model: Annotated[
        StrPath,
        Option("A run directory, or the name or directory of a VLM or PEFT adapter.", "RUN_OR_MODEL", positional=True),
    ]
    data: Annotated[Data, Option(DATA_HELP, "PREPARED")]
    output: Annotated[StrPath, Option("A .json or .jsonl file. An interrupted job resumes.", "FILE")]
    _: KW_ONLY
    config: Annotated[str | None, Option("The config to predict on. Default: the run's.", "NAME")] = None
    split: Annotated[str | None, Option("The split to predict on. Default: the reported split.", "NAME")] = None
    batch_size: Annotated[
        int | None, Option("VLM: the batch size of each process. Default: by free memory.", "N", COUNT)
    ] = None
    fp32: Annotated[bool, Option("VLM: compute in fp32 rather than in half precision.")] = False
    no_images: Annotated[bool, Option("VLM: ask the questions without their images, as a blind baseline.")] = False
    server: Annotated[str | None, Option("An OpenAI-compatible server that serves the model.", "URL")] = None
    concurrency: Annotated[int, Option("The number of concurrent requests to the server.", "N", COUNT)] = 16
    code: Annotated[Model | None, _CODE] = None
    sample: Annotated["Sample | None", Option("`per_type=` and `seed=` as one object.", python_only=True)] = None
    generation: Annotated["Generation | None", Option("The VLM options as one object.", python_only=True)] = None


@dataclass(frozen=True)
class AskSpec(Spec):
    """The parameters of `ask`."""

    run: Annotated[StrPath, Option("A run directory.", positional=True)]
    image: Annotated["ImageInput", Option("An image file. In Python also a PIL image.", positional=True)]
    question: Annotated[str, Option("The question.", positional=True)]
    _: KW_ONLY
    top: Annotated[int, Option("The number of answers.", "N", COUNT)] = 5
    code: Annotated[Model | None, _CODE] = None
