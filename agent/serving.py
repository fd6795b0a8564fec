"""What the hub's and the daemon's HTTP servers have in common."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from agent.config import split_address
from agent.protocol.errors import AgentError, UnreachableError, UsageError
from agent.protocol.http import RefusedError
from agent.protocol.places import socket_address

M = TypeVar("M", bound=BaseModel)
log = structlog.get_logger()

BACKLOG = 2048  # a large fleet reconnects all at once


def validated(model: type[M], data: bytes) -> M:
    try:
        return model.model_validate_json(data)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        place = ".".join(map(str, error["loc"])) or "body"
        raise UsageError(f"The request's '{place}' is wrong: {error['msg']}.") from None


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusedError as error:
        status, message = error.status, str(error)
    except UnreachableError as error:
        status, message = HTTPStatus.SERVICE_UNAVAILABLE, str(error)
    except AgentError as error:
        status, message = HTTPStatus.BAD_REQUEST, str(error)
    except web.HTTPException as error:
        status, message = error.status, f"{request.method} {request.path}: {error.text}"
    except ConnectionError:
        status, message = HTTPStatus.BAD_REQUEST, "The request was cut off."
    except Exception:
        log.exception("request_failed", method=request.method, path=request.path)
        status, message = HTTPStatus.INTERNAL_SERVER_ERROR, "The agent failed. Its log has more."
    return web.json_response({"error": message}, status=status)


@asynccontextmanager
async def listening(
    app: web.Application, *addresses: str | Path, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """A path is a Unix socket, open to all: the caller's uid decides what it may do."""
    # Long polls and log streams do not end by themselves, and their clients come back.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        for address in addresses:
            try:
                if isinstance(address, Path):
                    address.unlink(missing_ok=True)
                    await web.UnixSite(runner, stack.enter_context(socket_address(address))).start()
                    address.chmod(0o666)
                    stack.callback(address.unlink, missing_ok=True)
                else:
                    host, port = split_address(address)
                    await web.TCPSite(runner, host, port, ssl_context=tls, backlog=BACKLOG).start()
            except OSError as error:
                cause = (
                    os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                )
                raise UsageError(
                    f"Cannot listen on {address}: {cause}. Choose another address in the settings."
                ) from None
        yield
