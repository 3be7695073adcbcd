"""Find out which engine answers at an address, and send it recorded prompts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.progress import Progress
from eaglekit.recording.server import sglang, vllm
from eaglekit.recording.server.connection import Asked, Connection, ServerCounts

_PROTOCOLS = {"vllm": vllm, "sglang": sglang}


@dataclass(frozen=True, slots=True)
class Server:
    engine: str
    connection: Connection
    info: Fields  # what it says of itself
    protocol: Callable[[Connection, Fields, Sequence[Asked], Progress], ServerCounts]

    @property
    def version(self) -> str | None:
        return self.info.text("version")

    @property
    def release(self) -> str:
        """As --engine takes it."""
        number = (self.version or "").partition("+")[0]
        return f"{self.engine}@{number}" if number[:1].isdigit() else self.engine

    def ask(self, prompts: Sequence[Asked], progress: Progress) -> ServerCounts:
        return self.protocol(self.connection, self.info, prompts, progress)


def _identify(connection: Connection) -> Server:
    for engine, protocol in _PROTOCOLS.items():
        for page in protocol.INFO_PAGES:
            info = connection.json(page, optional=True)
            if info.values:
                return Server(engine=engine, connection=connection, info=info, protocol=protocol.ask)
    message = f"{connection.url} is neither vLLM nor SGLang."
    raise EaglekitError(Code.RUN_FAILED, message, "Give the server's root address.")


@contextmanager
def connect(url: str) -> Iterator[Server]:
    with closing(Connection(url)) as connection:
        yield _identify(connection)
