"""Reads a hub repository's small files and byte ranges, and falls back on the local cache.

huggingface_hub's own downloads take their endpoint, timeouts and offline switch from the process,
while each model here has an environment of its own. So the requests are made directly.
"""

import functools
import os
import ssl
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx
import huggingface_hub
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from draftgate.drafters.checkpoints.files import MAX_BYTES, Unreadable, read_file

QUIET_SECONDS = 5.0
TOTAL_SECONDS = 30.0
PAUSES = (1.0, 2.0)
_LONGEST_PAUSE = 20
_TOKEN_REMEDY = "set HF_TOKEN to a token that has access"


class _Passing(Unreadable):
    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message, "hub")
        self.retry_after = int(retry_after) if retry_after.isdecimal() else 0


class Repository:
    def __init__(
        self,
        repo: str,
        revision: str | None,
        subfolder: str,
        options: Mapping[str, Any],
        env: Mapping[str, str],
    ) -> None:
        try:
            validate_repo_id(repo)
        except ValueError as error:
            raise Unreadable(
                f"{repo} is neither a folder nor a hub id. Check it.", "absent"
            ) from error
        self._repo, self._revision, self._subfolder = repo, revision or "main", subfolder
        self._options, self._own_env = options, env
        self._env = {**os.environ, **env}
        # Once the hub has failed, only the cache is asked: one wait is enough.
        self._failure: Unreadable | None = None
        if self._is_on("VLLM_USE_MODELSCOPE"):
            raise Unreadable(f"{repo} comes from ModelScope. To check it, download it to a folder.")
        if self._is_on("HF_HUB_OFFLINE") or self._is_on("TRANSFORMERS_OFFLINE"):
            self._failure = Unreadable(
                f"{repo} is not wholly in the local cache, and HF_HUB_OFFLINE is set. Check the "
                "spelling. Download it first, or unset that."
            )

    def weight_files(self) -> list[str]:
        return ["model.safetensors"]

    def read(self, name: str, start: int = 0, size: int = MAX_BYTES) -> bytes | None:
        name = f"{self._subfolder}/{name}" if self._subfolder else name
        # The hub comes first, since vLLM too would replace a stale copy.
        if self._failure is None:
            try:
                return self._fetch_patiently(name, start, size)
            except Unreadable as failure:
                self._failure = failure
        if cached := self._cached(name):
            return read_file(cached, start, size)
        # A repository with one weights file has no index, and the cache need not record that.
        if name.endswith(".index.json"):
            return None
        raise self._failure

    def _fetch_patiently(self, name: str, start: int, size: int) -> bytes | None:
        """With a copy in the cache, there is no need to wait."""
        for pause in () if self._cached(name) else PAUSES:
            try:
                return self._fetch(name, start, size)
            except _Passing as failure:
                time.sleep(min(failure.retry_after or pause, _LONGEST_PAUSE))
        return self._fetch(name, start, size)

    def _fetch(self, name: str, start: int, size: int) -> bytes | None:
        endpoint = (self._env.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        url = f"{endpoint}/{self._repo}/resolve/{quote(self._revision, safe='')}/{quote(name)}"
        headers = {"Authorization": f"Bearer {token}"} if (token := self._token()) else {}
        if size < MAX_BYTES:
            headers |= {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        try:
            with httpx.stream(
                "GET",
                url,
                headers=headers,
                timeout=QUIET_SECONDS,
                follow_redirects=True,
                proxy=self._proxy(httpx.URL(url)),
                verify=_trust(self._env.get("SSL_CERT_FILE"), self._env.get("SSL_CERT_DIR")),
            ) as response:
                if response.is_success:
                    # A mirror may ignore the range and send the file from its start.
                    skip = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else start
                    return _first_bytes(response, skip + size)[skip:]
                self._raise_unless_absent(response, name)
                return None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError) as error:
            # The text of other errors can quote the token.
            cause = str(error) if isinstance(error, httpx.ConnectError) else type(error).__name__
            message = (
                f"the hub cannot be reached for {self._repo} ({cause}). Check the network, the "
                "proxy and HF_ENDPOINT, or give a local folder."
            )
            may_pass = isinstance(
                error, httpx.TimeoutException | httpx.RemoteProtocolError | httpx.ReadError
            )
            raise (_Passing(message) if may_pass else Unreadable(message, "hub")) from error

    def _raise_unless_absent(self, response: httpx.Response, name: str) -> None:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        if code == "GatedRepo":
            raise Unreadable(
                f"{self._repo} is gated. Accept its terms on the hub, and {_TOKEN_REMEDY}."
            )
        if code == "RevisionNotFound":
            raise Unreadable(
                f"{self._repo} has no revision '{self._revision}'. Check `revision`.", "absent"
            )
        if code == "EntryNotFound" or (status == 404 and name != "config.json"):
            return
        if status in (401, 404):
            raise Unreadable(
                f"{self._repo} is no folder here, and the hub has no such repository. Check the "
                f"spelling; if it is private, {_TOKEN_REMEDY}.",
                "absent",
            )
        if status == 403:
            raise Unreadable(
                f"the hub refuses access to {self._repo} (HTTP 403). Check the id, and "
                f"{_TOKEN_REMEDY}."
            )
        message = f"the hub answered HTTP {status} for {self._repo}. Try again later."
        if status in (408, 429) or status >= 500:
            raise _Passing(message, response.headers.get("Retry-After", ""))
        raise Unreadable(message, "hub")

    def _cached(self, name: str) -> Path | None:
        usual = self._env.get("HF_HUB_CACHE") or self._env.get("HUGGINGFACE_HUB_CACHE")
        for cache in (self._options.get("download_dir"), usual or self._home() / "hub"):
            try:
                found = cache and huggingface_hub.try_to_load_from_cache(
                    self._repo, name, Path(str(cache)).expanduser(), self._revision
                )
            except (OSError, ValueError):
                continue
            if found and isinstance(found, str):
                return Path(found)
        return None

    def _home(self) -> Path:
        caches = Path(self._env.get("XDG_CACHE_HOME") or "~/.cache")
        return Path(self._env.get("HF_HOME") or caches / "huggingface").expanduser()

    def _token(self) -> str | None:
        option = self._options.get("hf_token")
        if isinstance(option, str):
            return option.strip()
        if option is not True and self._is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            return None
        if token := self._env.get("HF_TOKEN") or self._env.get("HUGGING_FACE_HUB_TOKEN"):
            return token.strip()
        file = Path(self._env.get("HF_TOKEN_PATH") or self._home() / "token").expanduser()
        try:
            return file.read_text(encoding="utf-8-sig").strip()
        except (OSError, ValueError):
            return None

    def _proxy(self, url: httpx.URL) -> str | None:
        """A proxy in the model's own environment. httpx finds the process's by itself."""
        own = {key.lower(): value for key, value in self._own_env.items()}
        exempt = {key.lower(): value for key, value in self._env.items()}.get("no_proxy", "")
        if proxy_bypass_environment(url.host, {"no": exempt}):
            return None
        return own.get(f"{url.scheme}_proxy") or own.get("all_proxy") or None

    def _is_on(self, variable: str) -> bool:
        return self._env.get(variable, "").strip().lower() in ("1", "on", "yes", "true")


@functools.cache
def _trust(file: str | None, folder: str | None) -> ssl.SSLContext:
    """The system's certificates too, where a company's are: vLLM's downloads trust them."""
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    if file or folder:
        context.load_verify_locations(file or None, folder or None)
    return context


def _first_bytes(response: httpx.Response, size: int) -> bytes:
    deadline = time.monotonic() + TOTAL_SECONDS
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) >= size:
            break
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("the answer trickles")
    return bytes(data[:size])
