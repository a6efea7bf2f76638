"""Turns whatever goes wrong in a request's handler into an error of the API that was called."""

import logging
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from kvferry.router.api import routes
from kvferry.router.api.errors import ApiError, internal_error

logger = logging.getLogger(__name__)

# As an engine does.
_redirect_slash = web.normalize_path_middleware(
    append_slash=False,
    remove_slash=True,
    merge_slashes=False,
    redirect_class=web.HTTPTemporaryRedirect,
)


def error_handler(answer_preflight: Callable[[web.Request], web.Response | None]) -> Middleware:
    """A request that matches no route may yet be a browser's preflight, or have a stray slash."""

    @web.middleware
    async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.match_info.http_exception is not None:
                preflight = answer_preflight(request)
                return await _redirect_slash(request, handler) if preflight is None else preflight
            return await handler(request)
        except ApiError as error:
            if error.stream is None:
                return error_response(request, error)
            with suppress(ConnectionError):
                await error.stream.write_eof(routes.api_at(request.path).error_events(error))
            return error.stream
        except web.HTTPClientError as error:
            return error_response(request, from_aiohttp(request, error))
        except web.HTTPRedirection:
            raise
        except Exception:
            if not request.writer.output_size:
                logger.exception("the router failed on %r", request.path)
                return error_response(request, internal_error())
            with suppress(ConnectionError):
                await request.writer.write(
                    routes.api_at(request.path).error_events(internal_error())
                )
            raise  # aiohttp logs it, and closes the connection.

    return shape_errors


def error_response(request: web.BaseRequest, error: ApiError) -> web.Response:
    body, kind = routes.api_at(request.path).error_body(error), "application/json"
    return web.Response(status=error.status, body=body, content_type=kind, headers=error.headers)


def from_aiohttp(request: web.BaseRequest, error: web.HTTPClientError) -> ApiError:
    message = f"{error.reason}: {request.method} {request.rel_url.raw_path}"
    if error.status == 404 and request.path in routes.WITHHELD:
        message += ". The router does not forward this route, so send it to an engine."
    ours = ApiError(error.status, error.reason.lower().replace(" ", "_"), message)
    if "Allow" in error.headers:
        ours.headers = {"Allow": error.headers["Allow"]}
    return ours
