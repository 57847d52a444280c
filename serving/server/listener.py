"""Owns the server's socket, from before the model loads until the last request has drained."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

import uvicorn
from starlette.types import ASGIApp

from hloserve.common.errors import HloserveError

if TYPE_CHECKING:  # it imports JAX, and the socket is bound first
    from hloserve.runtime.engine.runner import Runner

_KEEP_ALIVE_S = 120  # longer than clients and routers keep an idle connection, so they close first
_FAREWELL_S = 2  # for aborted requests to send their last bytes

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, drain_s: int, engine: Runner) -> None:
        super().__init__(config)
        self._drain_s = drain_s
        self._engine = engine

    async def on_tick(self, counter: int) -> bool:
        if self._engine.failure is not None:  # it has failed its requests, so none needs draining
            self.config.timeout_graceful_shutdown = _FAREWELL_S
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_s, self._engine.close)
        await super().shutdown(sockets)


class Listener:
    """Binds at once, so that a port in use is reported before the slow part of a start."""

    def __init__(self, host: str, port: int) -> None:
        self._address = f"{host} port {port}"
        with self._explained():
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
            self._socket = socket.socket(family, kind, protocol)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        bound, port = self._socket.getsockname()[:2]
        self.is_loopback = ipaddress.ip_address(bound).is_loopback
        self.url = f"http://[{bound}]:{port}" if ":" in bound else f"http://{bound}:{port}"

    def serve(self, app: ASGIApp, drain_s: int, engine: Runner) -> None:
        """Serves until `engine` dies, or SIGTERM or SIGINT. Then open requests get `drain_s`."""
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,  # a URL can hold a key
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=drain_s + _FAREWELL_S,
        )
        server = _Server(config, drain_s, engine)
        # uvicorn raises the signal again when it has drained, which must not kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        with self._explained():
            self._socket.listen(config.backlog)
        logger.info("Serving at %s/v1, with a chat page at %s/", self.url, self.url)
        server.run([self._socket])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._socket.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            raise HloserveError(
                f"cannot listen on {self._address}: {reason}; choose another --port or --host"
            ) from None
