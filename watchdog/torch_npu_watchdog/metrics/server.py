"""Serves a metrics page on a socket that is already listening."""

import contextlib
import socket
import sys
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Server(ThreadingHTTPServer):
    """Calls ``render`` with the time of each request, never two at once."""

    def __init__(
        self, listener: socket.socket, render: Callable[[float], bytes], warn: Callable[[str], None]
    ) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._render = render
        self._warn = warn
        self._rendering = threading.Lock()

    def serve_until_shut(self) -> None:
        """Until another thread shuts the listening socket down."""
        with contextlib.suppress(OSError):
            while True:
                self.process_request(*self.socket.accept())

    def page(self) -> bytes | None:
        asked_at = time.monotonic()
        try:
            with self._rendering:
                return self._render(asked_at)
        except Exception as error:
            self._warn(f"a scrape failed: {error!r}")
            return None

    def handle_error(self, request: Any, client_address: Any) -> None:
        self._warn(f"a scrape failed: {type(sys.exc_info()[1]).__name__}")


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10  # For each read and write, so that an idle client does not keep its thread.

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/metrics", "/"):
            self.send_error(HTTPStatus.NOT_FOUND, "The metrics are at /metrics")
        elif (page := self.server.page()) is None:
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, "The boards could not be read")
        else:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", _CONTENT_TYPE)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests stay out of the job's log."""
