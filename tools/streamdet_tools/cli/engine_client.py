"""A client of the engine's HTTP API."""

import json
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPMessage, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from streamdet.errors import StreamdetError

_TIMEOUT_SECONDS = 600  # accepting an episode may compile kernels
_CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}


class EngineClient:
    """It uses no proxy and follows no redirect, so the token goes only to `url`."""

    def __init__(self, url: str, token_file: Path | None) -> None:
        self._url, self.token_file = url, token_file

    def send(
        self, method: str, path: str, query: Mapping[str, Any] | None = None, body: Any = None
    ) -> tuple[HTTPMessage, bytes]:
        headers = {"Content-Type": "application/json"}
        if self.token_file and method != "GET":
            token = self.token_file.read_text("latin-1").strip()
            if not (token.isascii() and token.isprintable()):
                raise StreamdetError(f"{self.token_file} must hold one line of ASCII")
            headers["Authorization"] = f"Bearer {token}"
        parameters = {key: value for key, value in (query or {}).items() if value is not None}
        try:
            url = urlsplit(self._url)
            if url.scheme not in _CONNECTIONS or not url.hostname:
                raise ValueError("--url must begin with http:// or https://, and a host")
            target = f"{url.path.rstrip('/')}/api/{path}?{urlencode(parameters)}"
            with closing(_CONNECTIONS[url.scheme](url.netloc, timeout=_TIMEOUT_SECONDS)) as client:
                client.request(method, target, body and json.dumps(body), headers)
                response = client.getresponse()
                content = response.read()
        except (OSError, ValueError, HTTPException) as error:
            raise StreamdetError(f"cannot reach an engine at {self._url}: {error}") from None
        if response.status >= 300:
            advice = "; give --token-file" * (response.status == 401)
            raise StreamdetError(content.decode(errors="replace")[:1000] + advice)
        return response.headers, content

    def fetch_json(self, path: str, **query: Any) -> Any:
        return self._decode_json(self.send("GET", path, query)[1])

    def post_json(self, path: str, body: Any) -> Any:
        return self._decode_json(self.send("POST", path, body=body)[1])

    def delete(self, path: str, name: str) -> None:
        self.send("DELETE", f"{path}/{quote(name, safe='')}")

    def _decode_json(self, content: bytes) -> Any:
        try:
            return json.loads(content)
        except ValueError:
            raise StreamdetError(f"the server at {self._url} is not a streamdet engine") from None
