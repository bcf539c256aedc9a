"""The review's page and its requests, on loopback. Every path starts with a secret token."""

import json
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from pydantic import BaseModel, Field

from ucda.common.errors import UserError, format_error
from ucda.server.report.rendering import map_names_to_colours, render_page
from ucda.server.review.hotkeys import assign_hotkeys
from ucda.server.review.session import ReviewSession, StaleQuestionError
from ucda.server.run.stored_run import StoredRun

_MAX_REQUEST_BYTES = 1024
_HTML = "text/html; charset=utf-8"
_TEXT = "text/plain; charset=utf-8"
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

Response = tuple[str, bytes]
"""A content type and a body."""


class _Request(BaseModel):
    id: str
    """The id of the question that the page shows."""
    class_id: int | None = Field(None, ge=0)


class _Routes:
    def __init__(self, run: StoredRun, session: ReviewSession) -> None:
        self._run = run
        self._session = session
        self._classes = run.manifest.classes

    def handle_get(self, route: str, query: dict[str, list[str]]) -> Response:
        colours = map_names_to_colours(self._classes.classes, self._classes)
        match route:
            case "":
                name = self._run.directory.path.resolve().name
                hotkeys = assign_hotkeys(self._classes.classes)
                return _HTML, render_page(
                    "review/review.html",
                    name=name,
                    classes=colours,
                    hotkeys=hotkeys,
                    merges=self._classes.merges,
                )
            case "estimates":
                return _HTML, render_page(
                    "review/estimates.html", review=self._session.estimates, classes=colours
                )
            case "frame":
                target = self._run.target
                return "image/jpeg", target.images[target.ids_by_name[query["name"][0]]]
            case "state":
                return self._encode_state()
        raise LookupError(route)

    def handle_post(self, route: str, body: bytes) -> Response:
        request = _Request.model_validate_json(body)
        match route:
            case "answer":
                class_name = None if request.class_id is None else self._classes.classes[request.class_id]
                self._session.record_answer(request.id, class_name, is_skipped=False)
            case "skip":
                self._session.record_answer(request.id, None, is_skipped=True)
            case "undo":
                self._session.undo_answer(request.id)
            case "finish":
                self._session.finish_requested.set()
            case _:
                raise LookupError(route)
        return self._encode_state()

    def _encode_state(self) -> Response:
        return "application/json", json.dumps(self._session.get_state()).encode()


class _RequestHandler(BaseHTTPRequestHandler):
    timeout = 10

    def __init__(self, routes: _Routes, token: str, *arguments: Any) -> None:
        self._routes = routes
        self._token = token
        super().__init__(*arguments)

    def do_GET(self) -> None:
        self._respond(lambda route: self._routes.handle_get(route, parse_qs(urlsplit(self.path).query)))

    def do_POST(self) -> None:
        self._respond(lambda route: self._routes.handle_post(route, self._read_body()))

    def _read_body(self) -> bytes:
        if not 0 <= (length := int(self.headers.get("Content-Length", 0))) <= _MAX_REQUEST_BYTES:
            raise ValueError(f"Content-Length is {length}")
        return self.rfile.read(length)

    def _respond(self, handle_route: Callable[[str], Response]) -> None:
        token, _, route = self.path.partition("?")[0].removeprefix("/").partition("/")
        status = HTTPStatus.OK
        try:
            if secrets.compare_digest(token.encode(), self._token.encode()):
                response = handle_route(route)
            else:
                status = HTTPStatus.FORBIDDEN
                response = (_TEXT, b"Open the whole address that `ucda review` printed.")
        except StaleQuestionError:
            status = HTTPStatus.CONFLICT
            response = (_TEXT, b"That question is no longer open.")
        except (LookupError, ValueError):
            status = HTTPStatus.BAD_REQUEST
            response = (_TEXT, b"The request is invalid.")
        except (UserError, OSError) as error:
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            response = (_TEXT, format_error(error).encode())
        content_type, body = response
        with suppress(ConnectionError):  # the tab was closed
            self.send_response(status)
            headers = _HEADERS | {"Content-Type": content_type, "Content-Length": len(body)}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Log nothing, because each request line holds the token."""


@contextmanager
def serve_review(run: StoredRun, session: ReviewSession, port: int) -> Iterator[str]:
    """Serve the page during the block, and yield its URL. Port 0 selects a free port."""
    token = secrets.token_urlsafe(24)
    try:
        server = ThreadingHTTPServer(
            ("127.0.0.1", port), partial(_RequestHandler, _Routes(run, session), token)
        )
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {error.strerror}. Give another --port.") from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{token}/"
        finally:
            server.shutdown()
