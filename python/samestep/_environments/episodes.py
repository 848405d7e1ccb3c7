"""The messages between the engine and the environments that run multi-turn episodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from samestep._data import Example
from samestep._environments.notes import Notes


class Episode(NamedTuple):
    ticket: int  # Identifies the episode, and is never reused.
    group: int  # The ticket of its group's first episode.
    example: Example
    messages: list[dict[str, Any]]
    seed: int  # The same for a group's episodes.
    temperature: float
    top_p: float
    max_new_tokens: int  # In each turn.


class Observation(NamedTuple):
    """An environment's answer. Here and in a Trajectory, an error leaves the episode unscored."""

    ticket: int
    token_ids: Sequence[int] = ()  # The whole first prompt, and after that only what is new.
    reward: float = 0.0
    done: bool = False
    error: str = ""
    stop_strings: Sequence[str] = ()
    notes: Notes = Notes()  # Of the whole episode, in its last observation.


class AgentTurn(NamedTuple):
    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    invalid_tool_call: bool = False
    malformed_thinking: bool = False


class Trajectory(NamedTuple):
    """A whole episode, which a NeMo Gym agent has run through the server."""

    ticket: int
    turns: Sequence[AgentTurn] = ()
    reward: float = 0.0
    masked: bool = False
    truncated: bool = False
    error: str = ""
