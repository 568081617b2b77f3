"""The routes, what guards them, and the server's life from its start until it has drained."""

import asyncio
import hmac
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .protocol import ApiError, Chat, Completion, Json, parse
from .service import Answer, Service


async def _read(request: Request, limit: int) -> bytes:
    body, too_large = bytearray(), ApiError(413, "too_large", f"a body may have {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _openai_routes(service: Service, api_key: str | None, max_body: int) -> APIRouter:
    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if api_key and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(key, api_key.encode())
        ):
            raise ApiError(401, "invalid_api_key", "send the key as 'Authorization: Bearer KEY'")

    routes, started = APIRouter(prefix="/v1", dependencies=[Depends(authorize)]), int(time.time())

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "lora_fx"}

    async def answer(query: Chat | Completion) -> Response:
        service.require_model(query.model)
        service.require_room(query)
        return Answer(service, query, await asyncio.to_thread(service.tokenize, query))

    @routes.get("/models")
    def models() -> Response:
        names = dict.fromkeys([service.base, *service.folder.names()])
        return JSONResponse({"object": "list", "data": [card(n) for n in names if n.isprintable()]})

    @routes.get("/models/{name:path}")
    def model(name: str) -> Response:
        service.require_model(name)
        return JSONResponse(card(name))

    @routes.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(parse(Completion, await _read(request, max_body)))

    @routes.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(parse(Chat, await _read(request, max_body)))

    return routes


def make_app(
    service: Service, api_key: str | None, max_body: int, on_death: Callable[[], None]
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        loop, is_over = asyncio.get_running_loop(), threading.Event()

        def pump() -> None:
            for results in service.engine.results(is_over):
                loop.call_soon_threadsafe(service.deliver, results)
            if not is_over.is_set():
                on_death()

        (thread := threading.Thread(target=pump, name="lora_fx-results", daemon=True)).start()
        yield
        is_over.set()
        thread.join()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(_openai_routes(service, api_key, max_body))

    @app.get("/health")
    async def health() -> Response:
        if not service.engine.is_running():
            raise ApiError(503, "stopping", "the engine has stopped")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, "unknown_url", error.detail)
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "incomplete_body", "the body ended early")
        known = error if isinstance(error, ApiError) else service.failure(error)
        service.metrics.requests.labels(known.status).inc()
        # OpenAI's clients would try a broken adapter twice more.
        headers = {"x-should-retry": "false"} if known.status == 500 else None
        return JSONResponse(known.body, known.status, headers)

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def make_server(
    service: Service, host: str, port: int, api_key: str | None, max_body: int
) -> uvicorn.Server:
    """It stops if the engine does, so that whatever supervises it starts another."""

    def stop() -> None:
        server.should_exit = True

    app = make_app(service, api_key, max_body, stop)
    server = uvicorn.Server(uvicorn.Config(app, host, port, access_log=False))
    return server


def run(server: uvicorn.Server) -> None:
    """uvicorn drains on SIGTERM, and then raises it again, which would skip the engine's stop."""
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        server.run()
    finally:
        signal.signal(signal.SIGTERM, before)
