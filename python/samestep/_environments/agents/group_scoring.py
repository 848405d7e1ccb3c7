"""Holds tool episodes until their whole group has ended, since a reward may compare them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from samestep._environments.agents.episode_process import Answer
from samestep._environments.episodes import Episode
from samestep._environments.rewards import Scorer, Verdict
from samestep._text import Messages


@dataclass
class _Group:
    playing: set[int] = field(default_factory=set)  # Tickets.
    ended: dict[int, tuple[Messages, list[int]]] = field(default_factory=dict)


class GroupScoring:
    """All of a group's episodes join before any ends. Each that ends is delivered one Answer."""

    def __init__(
        self, new_scorer: Callable[..., Scorer], deliver: Callable[[Answer], None]
    ) -> None:
        self.scorer = new_scorer(deliver=self._hand_out)
        self._deliver = deliver
        self._open: dict[int, _Group] = {}
        self._submitted: dict[int, list[int]] = {}  # Tickets by group. Another thread pops them.

    def join(self, episode: Episode) -> None:
        self._open.setdefault(episode.group, _Group()).playing.add(episode.ticket)

    def end(self, episode: Episode, completion: Messages, sampled_ids: list[int]) -> None:
        self._open[episode.group].ended[episode.ticket] = completion, sampled_ids
        self._stop_waiting_for(episode)

    def leave(self, episode: Episode) -> None:
        """It has its score, or has failed or been abandoned."""
        if group := self._open.get(episode.group):
            group.ended.pop(episode.ticket, None)
            self._stop_waiting_for(episode)

    def abandon_all(self) -> None:
        self._open.clear()
        self._submitted.clear()
        self.scorer.abandon_all()

    def _stop_waiting_for(self, episode: Episode) -> None:
        group = self._open[episode.group]
        group.playing.discard(episode.ticket)
        if group.playing:
            return
        del self._open[episode.group]
        if tickets := sorted(group.ended):
            self._submitted[episode.group] = tickets
            completions, ids = zip(*(group.ended[ticket] for ticket in tickets), strict=True)
            self.scorer.submit(episode.group, episode.example, completions, [*ids])

    def _hand_out(self, verdict: Verdict) -> None:
        tickets = self._submitted.pop(verdict.ticket, [])
        for ticket, score in zip(tickets, verdict.scores, strict=False):
            self._deliver(Answer(ticket, score, "" if score is not None else str(verdict.error)))
