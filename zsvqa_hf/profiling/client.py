"""The HTTP client and the request batching that the CoreNLP and LanguageTool clients share."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import requests
from requests.adapters import HTTPAdapter, Retry

from zsvqa_hf.profiling.results import MeasureUnavailableError

T = TypeVar("T")

_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS = 5, 600
_RETRY_STATUSES = (429, 503)
_MAX_BATCH_CHARACTERS = 5_000  # by default, a CoreNLP server limits a request to 15 s and 100,000 characters
_MAX_WORKERS = 4  # a LanguageTool server rejects more than eight queued requests


class RequestRejectedError(MeasureUnavailableError):
    """The server is reachable but rejected the request. A smaller request may succeed."""


class Client:
    """Sends text to one URL only: it ignores proxy settings and does not follow redirects."""

    product: str
    server_name: str  # the argument of `zsvqa serve`, and the option that takes the server's URL

    def __init__(self, url: str | None) -> None:
        self.hint = f"Start one with `zsvqa serve {self.server_name}` and pass its URL as `{self.server_name}=`."
        if not url:
            raise MeasureUnavailableError(f"It needs a {self.product} server. {self.hint}")
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.session = requests.Session()
        self.session.trust_env = False
        retry_policy = Retry(
            connect=0, read=0, status=5, status_forcelist=_RETRY_STATUSES, allowed_methods=None, backoff_factor=1
        )
        self.session.mount(self.url, HTTPAdapter(max_retries=retry_policy))

    def post(self, path: str, schema: type[T], **request: Any) -> T:
        """Send a POST request, and decode the JSON response as `schema`."""
        timeout = _CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS
        try:
            response = self.session.post(self.url + path, timeout=timeout, allow_redirects=False, **request)
        except requests.RequestException as error:
            raise MeasureUnavailableError(
                f"No {self.product} server responds at {self.url} ({type(error).__name__}). {self.hint}"
            ) from None
        if response.status_code != requests.codes.ok:
            reason = normalize_whitespace(response.text)[:200]
            raise RequestRejectedError(f"{self.url} returned HTTP {response.status_code} ({reason}). {self.hint}")
        try:
            return msgspec.json.decode(response.content, type=schema)
        except msgspec.DecodeError:
            raise MeasureUnavailableError(f"{self.url} did not return a {self.product} response. {self.hint}") from None


def send_batches(batches: Iterable[list[str]], send: Callable[[list[str]], list[T]]) -> Iterator[dict[str, T]]:
    """Send batches concurrently, and yield each one's results by text. A rejected batch is bisected and retried."""

    def send_or_bisect(texts: list[str]) -> dict[str, T]:
        try:
            return dict(zip(texts, send(texts), strict=True))
        except RequestRejectedError as error:
            if len(texts) == 1:
                raise MeasureUnavailableError(f"The server rejected the text {texts[0][:60]!r}: {error}") from None
            middle = len(texts) // 2
            return send_or_bisect(texts[:middle]) | send_or_bisect(texts[middle:])

    pool = ThreadPoolExecutor(min(_MAX_WORKERS, os.cpu_count() or 1))
    try:
        yield from pool.map(send_or_bisect, batches)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def iter_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Group `texts` into batches of at most `_MAX_BATCH_CHARACTERS`. A longer text is a batch by itself."""
    batch: list[str] = []
    character_count = 0
    for text in texts:
        if batch and character_count + len(text) > _MAX_BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
        batch.append(text)
        character_count += len(text)
    if batch:
        yield batch


def normalize_whitespace(text: str) -> str:
    """Collapse whitespace to single spaces, because both servers treat a line break as the end of a text."""
    return " ".join(text.split())
