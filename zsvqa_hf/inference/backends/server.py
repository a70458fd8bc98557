"""The backend of a model on an OpenAI-compatible server, such as vLLM."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

import msgspec

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.backends.base import InferenceBackend, reject_model_code
from zsvqa_hf.inference.backends.chat_client import ChatClient
from zsvqa_hf.inference.backends.data_urls import encode_image_file
from zsvqa_hf.inference.backends.endpoint import Endpoint
from zsvqa_hf.inference.generation import apply_default_prompt, build_generation
from zsvqa_hf.inference.journal import SERVER_KEY, Batch
from zsvqa_hf.inference.requests import Requests
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.runtime.ranks import get_process_count
from zsvqa_hf.specs.inference import DEFAULT_TIMEOUT, PredictSpec
from zsvqa_hf.vlm.prompting import Completion, group_indices

_RESERVED_FIELDS = ("model", "messages", "stream", "n")
# A job stops if this many first completions are empty or refused. One filtered image can have more rows than that.
_MAX_UNANSWERED_ROWS, _MAX_UNANSWERED_IMAGES = 16, 4


class ServerBackend(InferenceBackend):
    """A served model, which is identified by its name and its server's address."""

    def __init__(self, spec: PredictSpec) -> None:
        super().__init__(spec)
        reject_model_code(spec)
        self._model_name, self._generation = str(spec.model), build_generation(spec)
        self.name, self._endpoint = Path(self._model_name).name, Endpoint.resolve(str(spec.server), spec.api_key_env)
        self._request_options = _validate_request_options(spec.request_options or {})
        self._notes: list[str] = []
        if get_process_count() > 1:
            raise ZsvqaError("`server=` needs only one process. Run without a launcher, and raise `concurrency=`.")
        if spec.fp32:
            raise ZsvqaError("A server chooses its own precision. Leave out `fp32=True`.")
        if self._generation.processor_options:
            raise ZsvqaError("A server has its own processor. Leave out `processor_options=`, and set them there.")

    @classmethod
    def accepts(cls, spec: PredictSpec) -> bool:
        return spec.server is not None

    def set_default_prompt(self, prompt: str) -> None:
        self._generation = apply_default_prompt(self._generation, prompt)

    def get_settings(self) -> dict[str, Any]:
        # The name and the address are hashed because they may be private.
        settings = {"served_model": hash_json(self._model_name), SERVER_KEY: self._endpoint.digest}
        options = {"request_options": self._request_options} if self._request_options else {}
        return {**settings, **asdict(self._generation), **options}

    def list_notes(self) -> list[str]:
        return self._notes

    def generate(self, requests: Requests) -> Iterator[Batch]:
        """Yield completions as they arrive, once one of them has text: those of a broken server are not stored."""
        paths, timeout = requests.resolve_image_paths(), self.spec.timeout or DEFAULT_TIMEOUT
        client = ChatClient(self._endpoint, self._model_name, self._generation, self._request_options, timeout)
        with closing(client):
            batches = self._request_concurrently(client, requests, paths)
            first_batch: dict[int, Completion | None] = {}
            for batch in batches:
                first_batch.update(batch)
                if any(completion and completion.text for completion in batch.values()):
                    break
                image_count = len({paths[row] or row for row in first_batch})
                has_reached_limit = len(first_batch) >= _MAX_UNANSWERED_ROWS and image_count >= _MAX_UNANSWERED_IMAGES
                if has_reached_limit or len(first_batch) == len(requests):
                    raise self._build_unanswered_error(first_batch)
            yield first_batch
            yield from batches
        if "temperature" in client.unsupported_parameters:
            self._notes.append(f"{self.name} does not support temperature 0, so its answers may vary between runs.")

    def _request_concurrently(
        self, client: ChatClient, requests: Requests, paths: Sequence[str | None]
    ) -> Iterator[Batch]:
        """Keep `concurrency` requests in flight. After a failure, finish those and then raise."""
        questions, pending = requests.list_questions(), _iter_pending_rows(paths, requests.completed_rows)
        results: SimpleQueue[tuple[int, Completion | Exception | None]] = SimpleQueue()

        def request_row(row: int, image_url: str | None) -> None:
            try:
                results.put((row, client.request_completion(questions[row], image_url)))
            except Exception as error:  # raised on the main thread
                results.put((row, error))

        running_count, failure = 0, None
        while True:
            for arguments in islice(pending, 0 if failure else self.spec.concurrency - running_count):
                # Not a `ThreadPoolExecutor`: Python joins its threads at exit, so a hung request would block Ctrl-C.
                Thread(target=request_row, args=arguments, daemon=True).start()
                running_count += 1
            if not running_count:
                break
            finished = dict(results.get() for _ in range(max(1, results.qsize())))
            running_count -= len(finished)
            failure = failure or next((result for result in finished.values() if isinstance(result, Exception)), None)
            yield {row: result for row, result in finished.items() if not isinstance(result, Exception)}
        if failure:
            raise failure

    def _build_unanswered_error(self, batch: Batch) -> ZsvqaError:
        hint = (
            "They reached the token limit, probably while reasoning. Raise `max_new_tokens=`, or turn reasoning off "
            "with `request_options=`."
            if any(completion and completion.truncated for completion in batch.values())
            else "Check that the model accepts images and this `prompt=`, and see the server's log."
        )
        return ZsvqaError(
            f"The first {len(batch)} completions of {self._model_name} are all empty or refused, so none was stored. "
            + hint
        )


def _iter_pending_rows(paths: Sequence[str | None], completed_rows: Container[int]) -> Iterator[tuple[int, str | None]]:
    """Yield each pending row with its image's data URL, grouped by image so that the server's cache is hit."""
    for path, rows in group_indices(paths).items():
        if pending_rows := [row for row in rows if row not in completed_rows]:
            image_url = None if path is None else encode_image_file(path)
            yield from ((row, image_url) for row in pending_rows)


def _validate_request_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` as they are after a JSON round trip, so that they equal those of a stored job."""
    if reserved := [name for name in _RESERVED_FIELDS if name in options]:
        raise ZsvqaError(f"`request_options=` cannot set {reserved[0]}, which `predict` controls. Leave it out.")
    try:
        return msgspec.json.decode(msgspec.json.encode(dict(options)))
    except (TypeError, ValueError) as error:
        raise ZsvqaError(f"`request_options=` must map names to JSON values ({error}).") from None
