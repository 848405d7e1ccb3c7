"""The listening socket and the thread that answers it."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from samestep._errors import InputError
from samestep._text import Text

if TYPE_CHECKING:
    from samestep._engine import Service

_GRACE_S = 2  # For clients to read their last answer.
_KEEP_ALIVE_S = 75  # Longer than clients keep theirs, or they would reuse one as it closes.
_STALLED_S = 120  # A client that takes nothing of its answer for so long is dropped.


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 is any free port.
    api_key: str | None = field(default=None, repr=False)
    model_name: str = "samestep"
    tool_format: str | None = None  # None for the chat template's.
    reasoning: bool = False
    max_queue: int = 1024  # Unanswered samples. The engine's service must be given the same.
    max_body_bytes: int = 32 << 20  # Gym repeats every earlier turn's ids in each request.


@contextmanager
def serving(text: Text, settings: ServerSettings) -> Iterator[tuple["Service", str]]:
    """Starts a server. Yields the queue of requests for the engine to answer, and the URL."""
    from samestep._native import engine

    # The seed is random so that a resumed run does not repeat the samples of its first requests.
    service = engine.Service(settings.max_queue, secrets.randbits(63))
    with closing(service), Server(service, text, settings) as server:
        yield service, server.url


class Server:
    """Listens from __enter__ to __exit__. Off the main thread, uvicorn leaves signals alone."""

    url: str

    def __init__(self, service: "Service", text: Text, settings: ServerSettings) -> None:
        # Imported here, so that commands which serve nothing do not wait for FastAPI.
        import uvicorn

        from samestep._server.app import make_app
        from samestep._server.broker import Broker

        self._settings = settings
        self._broker = Broker(service, settings.max_queue)
        config = uvicorn.Config(
            make_app(self._broker, text, settings),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_GRACE_S,
        )
        self._uvicorn = uvicorn.Server(config)

    def __enter__(self) -> Self:
        listener = _listen(self._settings.host, self._settings.port)
        self.url = _url_of(listener)
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(listener)), name="server", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()

    async def _serve(self, listener: socket.socket) -> None:
        with listener:
            await asyncio.gather(
                self._uvicorn.serve([listener]),
                self._broker.relay(until=lambda: self._uvicorn.should_exit),
            )


def _listen(host: str, port: int) -> socket.socket:
    try:
        if not 0 <= port <= 65535:
            raise ValueError("a port is from 0 to 65535")
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot listen on {host!r}, port {port}: {error}. Choose another host or port."
        ) from error
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_S * 1000)
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # Nothing can connect to "any".
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
