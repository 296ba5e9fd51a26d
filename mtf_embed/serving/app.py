"""The server's endpoints, and `serve`."""

import asyncio
import contextlib
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from mtf_embed.errors import RetryableError, UsageError

try:
    import fastapi
    import uvicorn
except ImportError as error:
    raise UsageError('Serving needs pip install ".[serve]" in a clone of mtf_embed.') from error

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from mtf_embed.files import Path
from mtf_embed.inference.generation_options import require_range
from mtf_embed.inference.loading import load
from mtf_embed.inference.text_model import TextModel
from mtf_embed.serving import protocol
from mtf_embed.serving.batcher import Batcher
from mtf_embed.serving.choices import Choice, ChoiceFactory
from mtf_embed.serving.guard import Guard, is_loopback, make_error_response
from mtf_embed.special_tokens import END_ID

API_KEY_VARIABLE = "MTF_EMBED_API_KEY"
_END_TEXT = "\n"
_log = logging.getLogger(__name__)


def _describe_error(error: Exception) -> tuple[int, str]:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return 400, f"{'.'.join(map(str, first['loc'][1:2])) or 'body'}: {first['msg']}."
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, UsageError):
        return 503 if isinstance(error, RetryableError) else 400, str(error)
    return 500, "The request failed. The server's log has the cause."


class _Completion:
    """One request's choices, while the batcher runs them."""

    def __init__(self, choices: list[Choice], batcher: Batcher, model_name: str) -> None:
        self._choices, self._entries = choices, asyncio.Queue[Any]()
        self._header = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        loop = asyncio.get_running_loop()

        def put_entry(entry: Any) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._entries.put_nowait, entry)

        batcher.submit(choices, put_entry)

    async def _iterate_entries(self) -> AsyncIterator[dict[str, Any]]:
        try:
            for _ in self._choices:
                while True:
                    if isinstance(entry := await self._entries.get(), Exception):
                        raise HTTPException(*_describe_error(entry))
                    yield entry
                    if entry["finish_reason"]:
                        break
        finally:
            for choice in self._choices:
                choice.is_cancelled = True

    def _count_usage(self) -> dict[str, int]:
        choices = self._choices
        prompt_count = sum(len(x.prompt_ids) for x in choices[:: choices[0].request.n or 1])
        new_count = sum(len(x.generation.new_ids) for x in choices)
        return {
            "prompt_tokens": prompt_count,
            "completion_tokens": new_count,
            "total_tokens": prompt_count + new_count,
        }

    async def collect(self, request: fastapi.Request) -> JSONResponse:
        async def cancel_on_disconnect() -> None:
            await request.receive()
            self._entries.put_nowait(UsageError("The client disconnected."))

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            entries = sorted([x async for x in self._iterate_entries()], key=lambda x: x["index"])
        finally:
            watcher.cancel()
        return JSONResponse(self._header | {"choices": entries, "usage": self._count_usage()})

    async def stream(self, includes_usage: bool) -> AsyncIterator[str]:
        def format_event(**content: Any) -> str:
            return f"data: {json.dumps(self._header | content)}\n\n"

        try:
            async with contextlib.aclosing(self._iterate_entries()) as entries:  # type: ignore[type-var]
                async for entry in entries:
                    yield format_event(choices=[entry])
        except HTTPException as error:
            yield format_event(error={"message": error.detail})
        if includes_usage:
            yield format_event(choices=[], usage=self._count_usage())
        yield "data: [DONE]\n\n"


def create_app(
    model: TextModel, model_name: str, api_key: str | None = None, host: str = "127.0.0.1"
) -> fastapi.FastAPI:
    model.limit_shapes()
    batcher, factory, created = Batcher(model), ChoiceFactory(model), int(time.time())

    @contextlib.asynccontextmanager
    async def close_batcher(_: fastapi.FastAPI) -> AsyncIterator[None]:
        yield
        batcher.close()

    app = fastapi.FastAPI(openapi_url=None, lifespan=close_batcher)
    app.add_middleware(Guard, api_key=api_key, host=host)
    for error_class in RequestValidationError, HTTPException, UsageError:
        app.add_exception_handler(
            error_class, lambda _, error: make_error_response(*_describe_error(error))
        )

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        entry = {"id": model_name, "object": "model", "created": created, "owned_by": "mtf_embed"}
        return {"object": "list", "data": [entry]}

    @app.post("/v1/completions")
    async def complete(
        body: protocol.CompletionRequest, request: fastapi.Request
    ) -> fastapi.Response:
        if body.model not in (None, model_name):
            raise HTTPException(
                404, f"model is {body.model!r}, but this server has {model_name!r}."
            )
        completion = _Completion(
            await asyncio.to_thread(factory.create_choices, body), batcher, model_name
        )
        if not body.stream:
            return await completion.collect(request)
        events = completion.stream(bool(body.stream_options and body.stream_options.include_usage))
        return StreamingResponse(events, media_type="text/event-stream")

    # lm-evaluation-harness finds the boundary of a context through these three.
    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> dict[str, str]:
        return {"eos_token": _END_TEXT}

    @app.post("/tokenize")
    def tokenize(body: protocol.TokenizeRequest) -> dict[str, list[int]]:
        return {"tokens": [END_ID] if body.prompt == _END_TEXT else factory.encode(body.prompt)}

    @app.post("/detokenize")
    def detokenize(body: protocol.DetokenizeRequest) -> dict[str, str]:
        return {"prompt": "".join(factory.decode_each(factory.encode(body.tokens)))}

    return app


def serve(
    model_dir: Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    **options: Any,
) -> None:
    """Serves until it is interrupted. It takes the options of `load`, and port 0 is any free one.

    `api_key` defaults to $MTF_EMBED_API_KEY, and is required unless `host` is a loopback address.
    """
    api_key = api_key or os.environ.get(API_KEY_VARIABLE)
    if not (api_key or is_loopback(host)):
        raise UsageError(
            f"host {host!r} is not a loopback address, so {API_KEY_VARIABLE} must be set."
        )
    require_range("port", port, 0, 65535)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        model, name = (
            load(model_dir, process_count=1, **options),
            os.path.basename(os.path.abspath(model_dir)),
        )
        if not isinstance(model, TextModel):
            raise UsageError("serve needs a model of text, not of images.")
        _log.info("Serving the model %r on %s, port %d.", name, host, listener.getsockname()[1])
        config = uvicorn.Config(create_app(model, name, api_key, host), log_level="warning")
        uvicorn.Server(config).run([listener])
