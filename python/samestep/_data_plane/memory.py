"""The built-in store of a run that has one rank."""

from samestep._data_plane.store import Backend


class MemoryBackend(Backend):
    def __init__(self) -> None:
        self.pieces: dict[str, bytes] = {}

    def put(self, pieces: dict[str, bytes]) -> None:
        self.pieces |= pieces

    def get(self, keys: list[str]) -> list[bytes | None]:
        return [self.pieces.get(key) for key in keys]

    def remove(self, keys: list[str]) -> None:
        for key in keys:
            del self.pieces[key]
