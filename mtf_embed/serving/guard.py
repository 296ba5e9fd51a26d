"""ASGI middleware that refuses a request before its body is read."""

import ipaddress
import secrets
import socket
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from mtf_embed.errors import UsageError
from mtf_embed.serving.protocol import MAX_BODY_BYTES

_LOOPBACK_NAMES = "localhost", "127.0.0.1", "::1"


def is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None)
    except OSError as error:
        raise UsageError(f"Can't resolve host {host!r}: {error}.") from error
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses)


def make_error_response(status: int, message: str) -> JSONResponse:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind, "code": status}}, status)


class Guard:
    def __init__(self, app: Any, api_key: str | None, host: str) -> None:
        self._app, self._api_key, self._host_names = app, api_key, {*_LOOPBACK_NAMES, host}

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        refusal = self._check(Request(scope)) if scope["type"] == "http" else None
        await (make_error_response(*refusal) if refusal else self._app)(scope, receive, send)

    def _check(self, request: Request) -> tuple[int, str] | None:
        headers = request.headers
        if self._api_key:
            given, expected = headers.get("authorization", ""), f"Bearer {self._api_key}"
            if not secrets.compare_digest(given.encode("latin-1"), expected.encode()):
                return 401, "The API key is missing or wrong."
        elif request.url.hostname not in self._host_names or "origin" in headers:
            # Otherwise any web page could use the model, directly or by DNS rebinding.
            return 403, "Without an API key, only local programs may connect."
        if "transfer-encoding" in headers:
            return 411, "The request needs a Content-Length."
        if (size := int(headers.get("content-length", 0))) > MAX_BODY_BYTES:
            return 413, f"The request has {size} bytes, but the limit is {MAX_BODY_BYTES}."
        return None
