"""The backend of a `transformers` image-text-to-text model, with or without a PEFT adapter."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from zsvqa_hf.encoders.pretrained import Pretrained, resolve_model_name
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.backends.base import reject_model_code
from zsvqa_hf.inference.backends.local import LocalBackend, is_run_directory
from zsvqa_hf.inference.generation import apply_default_prompt, build_generation
from zsvqa_hf.inference.requests import Requests
from zsvqa_hf.specs.inference import PredictSpec
from zsvqa_hf.vlm.loading import ADAPTER_CONFIG, VLM_HINT, Adapter, resolve_generation
from zsvqa_hf.vlm.model import Vlm
from zsvqa_hf.vlm.prompting import Completion


class VlmBackend(LocalBackend):
    """A model or an adapter on the Hub or in a directory."""

    def __init__(self, spec: PredictSpec) -> None:
        super().__init__(spec)
        reject_model_code(spec)
        self._model_name, self._generation = resolve_model_name(spec.model), build_generation(spec)
        self.name = Path(self._model_name).name

    @classmethod
    def accepts(cls, spec: PredictSpec) -> bool:
        return spec.server is None and not is_run_directory(spec.model)

    def set_default_prompt(self, prompt: str) -> None:
        self._generation = apply_default_prompt(resolve_generation(self._generation, self._checkpoint[0]), prompt)

    def get_settings(self) -> dict[str, Any]:
        pretrained, adapter = self._checkpoint
        settings = {"weights": pretrained.fingerprint, **asdict(resolve_generation(self._generation, pretrained))}
        if adapter:
            settings["adapter"] = adapter.fingerprint
        if self.spec.fp32:
            settings["fp32"] = True
        return settings

    def generate(self, requests: Requests) -> Iterator[dict[int, Completion]]:
        pretrained, adapter = self._checkpoint
        vlm = Vlm(pretrained, self._generation, adapter=adapter, fp32=self.spec.fp32)
        return self._generate_with_vlm(vlm, requests)

    @cached_property
    def _checkpoint(self) -> tuple[Pretrained, Adapter | None]:
        """The files of the base model and of the adapter, if there is one. The first access may download them."""
        name = self._model_name
        if Path(name, ADAPTER_CONFIG).is_file():
            adapter = Adapter.open(name)
        else:
            try:
                return Pretrained.open(name, hint=VLM_HINT), None
            except ZsvqaError as model_error:
                try:
                    adapter = Adapter.open(name)
                except ZsvqaError:
                    raise model_error from None
        hint = f"It is the base model of {name}: correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        return Pretrained.open(adapter.base_model, hint=hint), adapter
