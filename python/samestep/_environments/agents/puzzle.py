"""The sliding puzzle, written to the same interface as a user's environment."""

import random
import re

_ACTION = re.compile(r"<action>((?:(?!<action>).)*?)</action>", re.DOTALL)
_GAP = 0
# Where the gap goes, in rows and columns.
_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
# A small model copies a choice from a line of its own far more often than from a sentence.
_HOW = "Your reply must be exactly one of these lines:" + "".join(
    f"\n<action>{move}</action>" for move in _MOVES
)


class SlidingPuzzle:
    def __init__(self, size: int, shuffle_moves: int, max_moves: int) -> None:
        self._size = size
        self._shuffle_moves = shuffle_moves
        self._moves_left = max_moves
        self._goal = [*range(1, size * size), _GAP]
        self._tiles = list(self._goal)

    def reset(self, seed: int) -> str:
        self._shuffle(random.Random(seed))
        return f"Move the gap (_) until the board is:\n{self._draw(self._goal)}\n\n{self._ask()}"

    def step(self, action: str) -> tuple[str, float, bool]:
        self._moves_left -= 1
        chosen = _ACTION.findall(action)
        move = chosen[-1].strip().lower() if chosen else None
        if move not in _MOVES:
            remark = "That is not a move. "
        elif move not in self._targets():
            remark = f"The gap cannot move {move}. "
        else:
            remark = ""
            self._move_gap(self._targets()[move])
        solved = self._tiles == self._goal
        return remark + self._ask(), float(solved), solved or self._moves_left <= 0

    def _shuffle(self, choices: random.Random) -> None:
        """Legal moves from the goal, so the board can be solved. None undoes the one before."""
        before, moves = None, 0
        while moves < self._shuffle_moves or self._tiles == self._goal:
            target = choices.choice([cell for cell in self._targets().values() if cell != before])
            before, moves = self._tiles.index(_GAP), moves + 1
            self._move_gap(target)

    def _targets(self) -> dict[str, int]:
        row, column = divmod(self._tiles.index(_GAP), self._size)
        return {
            name: (row + down) * self._size + column + right
            for name, (down, right) in _MOVES.items()
            if 0 <= row + down < self._size and 0 <= column + right < self._size
        }

    def _move_gap(self, target: int) -> None:
        self._tiles[self._tiles.index(_GAP)], self._tiles[target] = self._tiles[target], _GAP

    def _ask(self) -> str:
        return f"The board is:\n{self._draw(self._tiles)}\n\n{_HOW}"

    def _draw(self, tiles: list[int]) -> str:
        rows = (tiles[start : start + self._size] for start in range(0, len(tiles), self._size))
        return "\n".join(" ".join(str(tile or "_") for tile in row) for row in rows)
