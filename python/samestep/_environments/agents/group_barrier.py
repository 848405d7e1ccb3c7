"""Holds episodes until their whole group has ended, since a reward may compare them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from samestep._environments.agents.requests import Answer
from samestep._environments.episodes import Episode
from samestep._environments.rewards.scorer import Scorer
from samestep._environments.rewards.weighted_sum import GroupResult
from samestep._text import Message


class Ending(NamedTuple):
    """What the reward functions get of an episode."""

    completion: list[Message]
    sampled_ids: list[int]
    snapshot: str  # Of its environment, if a function may read that.
    earned: dict[str, float]  # From its environment, under the class's name.


@dataclass
class _Group:
    running: set[int] = field(default_factory=set)  # Tickets.
    ended: dict[int, Ending] = field(default_factory=dict)


class GroupBarrier:
    """All of a group's episodes join before any ends. Each that ends is delivered one Answer,
    whose result is its score and notes."""

    def __init__(self, scorer: Scorer, deliver: Callable[[Answer], None]) -> None:
        self.scorer, self._deliver = scorer, deliver
        scorer.deliver = self._deliver_scores
        self._open: dict[int, _Group] = {}
        self._submitted: dict[int, list[int]] = {}  # Tickets by group. Another thread pops them.

    def join(self, episode: Episode) -> None:
        self._open.setdefault(episode.group, _Group()).running.add(episode.ticket)

    def end(self, episode: Episode, ending: Ending) -> None:
        self._open[episode.group].ended[episode.ticket] = ending
        self._stop_waiting_for(episode)

    def leave(self, episode: Episode) -> None:
        """Removes an episode that has been scored, has failed or has been abandoned."""
        if group := self._open.get(episode.group):
            group.ended.pop(episode.ticket, None)
            self._stop_waiting_for(episode)

    def abandon_all(self) -> None:
        self._open.clear()
        self._submitted.clear()
        self.scorer.abandon_all()

    def _stop_waiting_for(self, episode: Episode) -> None:
        group = self._open[episode.group]
        group.running.discard(episode.ticket)
        if group.running:
            return
        del self._open[episode.group]
        if tickets := sorted(group.ended):
            self._submitted[episode.group] = tickets
            columns = zip(*(group.ended[ticket] for ticket in tickets), strict=True)
            self.scorer.submit(episode.group, episode.example, *map(list, columns))

    def _deliver_scores(self, result: GroupResult) -> None:
        tickets = self._submitted.pop(result.ticket, [])
        for ticket, score, notes in zip(tickets, result.scores, result.notes, strict=False):
            error = str(result.error) if score is None else ""
            self._deliver(Answer(ticket, (score, notes), error))
