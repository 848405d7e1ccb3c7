"""How large a recipe may grow. A few lines of aliases, parents or `${...}` can mean billions."""

from collections import Counter

MAX_FILE_CHARS = 1 << 20
MAX_DEPTH = 32  # OmegaConf runs out of stack before 100.
MAX_REFERENCES_IN_A_VALUE = 256  # Its text is built before it can be measured.
_LIMITS = {"files": 128, "values": 50_000, "characters": 1 << 24, "references": 5_000}


class Budget:
    """Whatever is used twice counts twice."""

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()

    def overdrawn_by(self, **amounts: int) -> str | None:
        """Spends these, and describes the first limit that is now passed."""
        self._spent.update(amounts)
        over = (name for name in amounts if self._spent[name] > _LIMITS[name])
        return next((f"the recipe expands to over {_LIMITS[name]:,} {name}" for name in over), None)
