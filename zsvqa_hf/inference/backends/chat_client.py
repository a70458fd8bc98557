"""One chat completion from an OpenAI-compatible server, and the distinction between a refusal and a failure."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from PIL import Image

from zsvqa_hf.errors import ZsvqaError, describe_cause
from zsvqa_hf.inference.backends.data_urls import encode_pixels
from zsvqa_hf.inference.backends.endpoint import Endpoint
from zsvqa_hf.vlm.prompting import Completion, Generation

logger = logging.getLogger(__name__)

_REASONING_TOKENS = 8192  # added to `max_new_tokens` in `max_completion_tokens`, which also counts hidden reasoning
_MAX_QUOTED_CHARACTERS = 300  # of a question or a server's response in a message
_CONTENT_FILTER_CODES = ("content_filter", "content_policy_violation")
_REJECTION_STATUSES = (400, 403, 413, 415, 422, 451)  # these may depend on the request's image or question
_CONTROL_QUESTION = "What color is snow?"


class _Message(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None


class _Response(msgspec.Struct):
    choices: list[_Choice]


class _RejectionError(Exception):
    """A rejection that may be specific to one request. The arguments are the summary and the hint."""


class ChatClient:
    """A thread-safe client of one model.

    Args:
        endpoint: The server.
        model_name: The model's name on the server.
        generation: The prompt and the maximum length of a completion.
        request_options: Fields that override those of each request's body. None removes a field.
        timeout: The time limit of each attempt, in seconds.

    Attributes:
        unsupported_parameters: The default parameters that the server has rejected, which later requests omit.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        model_name: str,
        generation: Generation,
        request_options: Mapping[str, Any],
        timeout: float,
    ) -> None:
        self._endpoint, self._model_name, self._generation = endpoint, model_name, generation
        self._request_options, self._client = request_options, endpoint.create_client(timeout)
        self.unsupported_parameters: set[str] = set()

    def close(self) -> None:
        self._client.close()

    def request_completion(self, question: str, image_url: str | None) -> Completion | None:
        """Ask one question.

        Args:
            question: The question, without the prompt.
            image_url: The image's data URL, or None to send only text.

        Returns:
            The completion, or None if the server refused this question or image.

        Raises:
            ZsvqaError: The server failed, or it also rejects a trivial request.
        """
        try:
            return self._send_request(question, image_url)
        except _RejectionError as rejection:
            summary, hint = rejection.args
            if not self._try_control_request(with_image=image_url is not None):
                raise ZsvqaError(f"{summary} {hint}") from None
            logger.warning("%s The question counts as refused.", summary)
            return None

    def _try_control_request(self, *, with_image: bool) -> bool:
        """Return whether a trivial request succeeds. It fails if every request is rejected, as without credit."""
        image_url = encode_pixels(Image.new("RGB", (224, 224), "white")) if with_image else None
        try:
            return self._send_request(_CONTROL_QUESTION, image_url) is not None
        except (ZsvqaError, _RejectionError):
            return False

    def _send_request(self, question: str, image_url: str | None) -> Completion | None:
        import openai

        content: Any = self._generation.format_prompt(question)
        if image_url is not None:
            content = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": content}]
        parameters = self._build_parameters()
        body = {"model": self._model_name, "messages": [{"role": "user", "content": content}], **parameters}
        try:
            response = self._client.post("/chat/completions", body=body, cast_to=bytes)
        except openai.APIStatusError as error:
            is_rejection = error.status_code in _REJECTION_STATUSES
            if is_rejection and error.code in _CONTENT_FILTER_CODES:
                return None
            if is_rejection and (names := _find_unsupported(error, parameters.keys() - self._request_options.keys())):
                self.unsupported_parameters.update(names)
                return self._send_request(question, image_url)
            cause = f"status {error.status_code}: {error.response.text}"
            raise self._build_error(question, cause, self._get_hint(error.response), is_rejection) from None
        except openai.APITimeoutError:
            raise self._build_error(question, "timed out", "Check that it is running, or raise `timeout=`.") from None
        except openai.APIError as error:
            cause = describe_cause(error.__cause__ or error)
            raise self._build_error(question, cause, "Check that it is running.") from None
        try:
            choices = msgspec.json.decode(response, type=_Response).choices
        except (msgspec.DecodeError, ValueError):
            choices = None
        if not choices or choices[0].finish_reason in ("abort", "error"):
            hint = "Check the URL, and see the server's log."
            raise self._build_error(question, f"it sent {response.decode(errors='replace')}", hint, choices == [])
        return _to_completion(choices[0])

    def _build_parameters(self) -> dict[str, Any]:
        parameters: dict[str, Any] = {} if "temperature" in self.unsupported_parameters else {"temperature": 0}
        if "max_tokens" in self.unsupported_parameters:
            parameters["max_completion_tokens"] = self._generation.max_new_tokens + _REASONING_TOKENS
        elif self._request_options.get("max_completion_tokens") is None:
            parameters["max_tokens"] = self._generation.max_new_tokens
        return {name: value for name, value in {**parameters, **self._request_options}.items() if value is not None}

    def _get_hint(self, response: Any) -> str:
        if response.status_code == 401:
            if self._endpoint.is_openai:
                return "Set OPENAI_API_KEY, or the variable in `api_key_env=`, to your API key."
            return "Pass `api_key_env=` with the name of the environment variable that contains its API key."
        if response.status_code == 404:
            return "Check the model's name, and the URL, which usually ends in /v1."
        return "Pass the redirect's target URL." if response.is_redirect else "See its log."

    def _build_error(self, question: str, cause: str, hint: str, is_rejection: bool = False) -> Exception:
        cause = cause.replace(self._endpoint.api_key, "[the key]") if self._endpoint.api_key else cause
        quoted = "".join(filter(str.isprintable, " ".join(cause.split())))[:_MAX_QUOTED_CHARACTERS]
        summary = (
            f"{self._endpoint.url} returned no completion of {self._model_name} for "
            f"{question[:_MAX_QUOTED_CHARACTERS]!r} ({quoted})."
        )
        hint += " Repeat the command to resume."
        return _RejectionError(summary, hint) if is_rejection else ZsvqaError(f"{summary} {hint}")


def _find_unsupported(error: Any, default_parameters: set[str]) -> set[str]:
    """Return those of `default_parameters` that `error` calls unsupported, as OpenAI's reasoning models do."""
    text = error.response.text.lower()
    if "support" not in text:
        return set()
    return {name for name in default_parameters & {"max_tokens", "temperature"} if name in (error.param or text)}


def _to_completion(choice: _Choice) -> Completion | None:
    message = choice.message or _Message()
    if choice.finish_reason == "length":  # a reasoning model may have no text yet
        return Completion((message.content or "").strip(), truncated=True)
    if message.content is None or message.refusal or choice.finish_reason == "content_filter":
        return None
    return Completion(message.content.strip())
