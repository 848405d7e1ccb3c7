"""The course of an episode, written as a generator.

To have the policy take a turn, the generator yields an Observation. It is resumed with the sampled
ids, or with None if the episode has reached a limit. To wait for the user's code, it yields None
and is resumed with the result. It returns the episode's reward.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from samestep._data import Example
from samestep._data.template_columns import read_tools
from samestep._environments.agents.episode_pool import EpisodePool
from samestep._environments.agents.episode_threads import EpisodeThreads
from samestep._environments.agents.group_barrier import Ending, GroupBarrier
from samestep._environments.agents.programs import Interface
from samestep._environments.episodes import Episode, Observation
from samestep._environments.notes import Notes
from samestep._environments.rewards.calls import ENVIRONMENTS
from samestep._environments.rewards.scorer import answer_of
from samestep._environments.rewards.weighted_sum import Score
from samestep._text import Text
from samestep._text.chats import Message
from samestep._text.replies.formats.form import Reply
from samestep._text.replies.reader import parse_reply
from samestep._text.replies.thoughts import opens_thought, with_open_tag
from samestep._text.tool_messages import function_of

_Result = TypeVar("_Result")
Schema = dict[str, Any]
Steps = Generator[Observation | None, Any, _Result]

_MALFORMED = "Error: a tool call could not be read. Write it in the form that was described."


@dataclass
class Transcript:
    episode: Episode
    completion: list[Message] = field(default_factory=list)  # The messages after the prompt.
    sampled_ids: list[int] = field(default_factory=list)
    earned: float = 0.0  # From the environment.
    notes: Notes = field(default_factory=Notes)


@dataclass
class AgentLoop:
    """A turn's tool calls are run. Any other turn goes to `step`, or else ends the episode."""

    pool: EpisodePool | EpisodeThreads
    interface: Interface
    schemas: list[Schema]
    barrier: GroupBarrier | None  # None without reward functions.
    text: Text
    stops: list[str]
    format: str | None  # Of tool calls. None without tools, and turns are then not parsed.
    reasoning: bool

    def check(self, example: Example) -> None:
        if self.interface.reset:
            self.interface.reset.check("environment's", {"seed", *_columns_of(example)})
        if self.barrier:
            self.barrier.scorer.check(example, has_environment=self.interface.reset is not None)

    def run_episode(self, so_far: Transcript) -> Steps[float]:
        if self.barrier:
            self.barrier.join(so_far.episode)
        try:
            yield from self._converse(so_far)
            return (yield from self._score(so_far))
        finally:  # Reached too when the coroutine is dropped.
            if self.barrier:
                self.barrier.leave(so_far.episode)

    def _ask(self, so_far: Transcript, method: str, argument: Any = None) -> Steps[Any]:
        self.pool.ask(so_far.episode, method, argument)
        return (yield None)

    def _converse(self, so_far: Transcript) -> Steps[None]:
        episode = so_far.episode
        prompt, tools = episode.messages, self._tools_for(episode.example)
        if self.interface.reset:
            columns = {"seed": episode.seed, **_columns_of(episode.example)}
            prompt = _with_opening(prompt, (yield from self._ask(so_far, "reset", columns)))
        if self.format:
            so_far.notes.measurements |= {"tool_calls": 0, "tool_errors": 0}
        ids = self.text.encode_chat(prompt, tools, tool_format=self.format)
        while turn := (yield Observation(episode.ticket, ids, stop_strings=self.stops)):
            history = [*prompt, *so_far.completion]
            so_far.sampled_ids += turn
            open_tag = self.text.open_thought(ids, history)
            if not (answers := (yield from self._answer(so_far, turn, tools, open_tag))):
                return
            so_far.completion += answers
            ids = self.text.encode_reply_to(history, turn, answers, tools, None, self.format)

    def _tools_for(self, example: Example) -> list[Schema] | None:
        """The program's, then any others that the row lists."""
        names = {function_of(tool)["name"] for tool in self.schemas}
        others = (
            x for x in read_tools(example.columns) or [] if function_of(x)["name"] not in names
        )
        return [*self.schemas, *others] or None

    def _answer(
        self, so_far: Transcript, turn: list[int], tools: list[Schema] | None, open_tag: str
    ) -> Steps[list[Message]]:
        """Adds the turn to the transcript, and returns what follows it, if anything does."""
        written = with_open_tag(self.text.decode(turn), open_tag)
        if self.format:
            options = {"reasoning": self.reasoning, "in_thought": opens_thought(open_tag)}
            reply = parse_reply(written, self.format, tools or [], **options)
            so_far.completion.append(_assistant_message(reply))
            if reply.calls or reply.malformed:
                return (yield from self._run_tools(so_far, reply))
        else:
            so_far.completion.append({"role": "assistant", "content": written})
        if not self.interface.has_step:
            return []
        observation, reward, done = yield from self._ask(so_far, "step", written)
        so_far.earned += reward
        return [] if done else [{"role": "user", "content": observation}]

    def _run_tools(self, so_far: Transcript, reply: Reply) -> Steps[list[Message]]:
        names, results = [call.name for call in reply.calls], []
        if reply.calls:
            results = yield from self._ask(so_far, "run", [tuple(call) for call in reply.calls])
        if reply.malformed:
            names, results = [*names, ""], [*results, (_MALFORMED, True)]
        so_far.notes.measurements["tool_calls"] += len(results)
        so_far.notes.measurements["tool_errors"] += sum(is_error for _, is_error in results)
        return [
            {"role": "tool", "name": name, "content": text}
            for name, (text, _) in zip(names, results, strict=True)
        ]

    def _score(self, so_far: Transcript) -> Steps[float]:
        interface, episode = self.interface, so_far.episode
        if interface.has_get_reward:
            last = yield from self._ask(so_far, "get_reward")
            so_far.earned += last
        earned = {interface.class_name: so_far.earned} if interface.gives_rewards else {}
        if not self.barrier:
            return Score(earned, {interface.class_name: 1.0})
        functions = self.barrier.scorer.functions[episode.example.env_name].signatures
        is_read = interface.reset and any(each.accepts(ENVIRONMENTS) for each in functions)
        snapshot = (yield from self._ask(so_far, "snapshot")) if is_read else ""
        self.pool.release(episode)  # Others of its group may be waiting for a process.
        self.barrier.end(episode, Ending(so_far.completion, so_far.sampled_ids, snapshot, earned))
        scored: tuple[Score, Notes] = yield None
        so_far.notes.add(scored[1])
        return scored[0]


def _columns_of(example: Example) -> dict[str, Any]:
    answer = answer_of(example)
    return example.columns if answer is None else example.columns | {"answer": answer}


def _with_opening(messages: list[Message], opening: str) -> list[Message]:
    if not opening:
        return messages
    last = max(i for i, message in enumerate(messages) if message["role"] == "user")
    # Unlike an f-string, `+` keeps a TrustedText's record of which parts are trusted.
    extended = messages[last] | {"content": messages[last]["content"] + f"\n\n{opening}"}
    return [*messages[:last], extended, *messages[last + 1 :]]


def _assistant_message(reply: Reply) -> Message:
    message: Message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [
            {"type": "function", "function": call._asdict()} for call in reply.calls
        ]
    return message
