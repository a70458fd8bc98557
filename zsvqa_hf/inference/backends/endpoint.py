"""A server's address, and the credentials that it may receive."""

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.hashing import hash_json

if TYPE_CHECKING:
    from openai import OpenAI

_OPENAI_ORIGIN = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?")  # the prefix is a region, such as "eu."
_OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_MAX_RETRIES = 6  # after a 429, a 5xx, a timeout or a lost connection. The delay is Retry-After, or else 0.5 s to 8 s
_MAX_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Endpoint:
    """A validated base URL.

    Attributes:
        url: The URL as passed.
        digest: Identifies the address in a stored job without disclosing it.
        is_openai: Whether this is OpenAI's own address, the only one that receives the `OPENAI_*` variables.
        api_key: The bearer token, or "" if the server receives none.
    """

    url: str
    digest: str
    is_openai: bool
    api_key: str = field(repr=False)

    @classmethod
    def resolve(cls, url: str, api_key_env: str | None = None) -> Self:
        """Validate `url` and read its key. Errors quote neither argument, because either may contain a secret."""
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ZsvqaError("`server=` is not an HTTP URL. Pass one such as http://localhost:8000/v1.")
        if "@" in parts.netloc or parts.query:
            raise ZsvqaError("`server=` must not contain a password or a query. Pass `api_key_env=` instead.")
        is_openai = _OPENAI_ORIGIN.fullmatch(f"{parts.scheme}://{parts.netloc.lower()}") is not None
        variable = _OPENAI_KEY_VARIABLE if is_openai and api_key_env is None else api_key_env
        api_key = os.environ.get(variable, "").strip() if variable else ""
        if api_key_env is not None and not api_key:
            raise ZsvqaError(
                "The environment variable in `api_key_env=` is unset or empty. Pass its name, not its value."
            )
        if not (api_key.isascii() and api_key.isprintable()):
            raise ZsvqaError(f"{variable} contains a non-ASCII or unprintable character. Set it again.")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        return cls(url, hash_json(parts.scheme, parts.hostname, port, parts.path.rstrip("/")), is_openai, api_key)

    def create_client(self, timeout: float) -> "OpenAI":
        """Return a client that sends to this URL only: it follows no redirect, and uses no proxy for plain HTTP."""
        import openai

        http_client = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=urlsplit(self.url).scheme == "https",
            event_hooks={"request": [] if self.is_openai else [self._replace_headers]},
        )
        return openai.OpenAI(
            base_url=self.url,
            api_key=self.api_key or "none",
            timeout=openai.Timeout(timeout, connect=min(timeout, _MAX_CONNECT_SECONDS)),
            max_retries=_MAX_RETRIES,
            http_client=http_client,
        )

    def _replace_headers(self, request: Any) -> None:
        """Discard all of the client's headers. It builds some from `OPENAI_*` variables, which vary by release."""
        request.headers.clear()
        request.headers.update(
            {
                "Host": request.url.netloc.decode(),
                "User-Agent": "zsvqa-hf",
                "Accept": "application/json",
                "Content-Type": "application/json",
                "Content-Length": str(len(request.content)),
            }
        )
        if self.api_key:
            request.headers["Authorization"] = f"Bearer {self.api_key}"
