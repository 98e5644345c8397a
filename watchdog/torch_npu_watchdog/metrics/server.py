"""Serves a collector with prometheus-client's handler, on a socket that is already listening."""

import contextlib
import socket
import sys
from collections.abc import Callable
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.registry import Collector


class Server(ThreadingHTTPServer):
    """Each client has a thread. prometheus-client's own server cannot take over a socket."""

    def __init__(
        self, listener: socket.socket, collector: Collector, warn: Callable[[str], None]
    ) -> None:
        registry = CollectorRegistry(auto_describe=True)
        registry.register(collector)
        super().__init__(listener.getsockname(), _Handler.factory(registry), False)
        self.socket.close()
        self.socket, self.warn = listener, warn

    def serve_until_shut(self) -> None:
        """Serves until another thread shuts the listening socket down, and never polls."""
        with contextlib.suppress(OSError):
            while True:
                self.process_request(*self.socket.accept())

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Warns in one line, where the base class would print a traceback."""
        self.warn(f"a scrape failed: {type(sys.exc_info()[1]).__name__}")


class _Handler(MetricsHandler):
    server: Server
    timeout = 10  # For each read and write, so that an idle client does not keep its thread.

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/metrics", "/"):
            return self.send_error(HTTPStatus.NOT_FOUND, "The metrics are at /metrics")
        try:
            super().do_GET()
        except (ConnectionError, TimeoutError):  # The client's, so there is nobody to answer.
            raise
        except Exception as error:
            self.server.warn(f"a scrape failed: {error!r}")
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, "The boards could not be read")
