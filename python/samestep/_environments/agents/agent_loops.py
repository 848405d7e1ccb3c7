"""The course of an episode, with a user's environment or with tools, each written as a generator.

To have the policy take a turn, the generator yields an Observation. It is resumed with the sampled
ids, or with None if the episode has reached a limit. To wait for a worker process, it yields None
and is resumed with the worker's result. It returns the episode's last reward.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from samestep._data import Example
from samestep._data.tools import read_tools
from samestep._environments.agents.episode_pool import EpisodePool
from samestep._environments.agents.group_barrier import GroupBarrier
from samestep._environments.episodes import Episode, Observation
from samestep._environments.rewards.child import Signature
from samestep._environments.rewards.scorer import answer_of
from samestep._text import Text
from samestep._text.chats import Message
from samestep._text.replies.formats.form import Reply
from samestep._text.replies.reader import parse_reply
from samestep._text.replies.thoughts import opens_thought, with_open_tag
from samestep._text.tool_messages import function_of

Schema = dict[str, Any]
EpisodeCoroutine = Generator[Observation | None, Any, float]

_MALFORMED = "Error: a tool call could not be read. Write it in the form that was described."


@dataclass
class EnvironmentLoop:
    pool: EpisodePool
    reset: Signature
    text: Text
    stops: list[str]

    def check(self, example: Example) -> None:
        self.reset.check("environment's", {"seed", *_columns_of(example)})

    def run_episode(self, episode: Episode) -> EpisodeCoroutine:
        self.pool.ask(episode, "reset", {"seed": episode.seed, **_columns_of(episode.example)})
        history = _with_opening(episode.messages, (yield None))
        tools = read_tools(episode.example.columns)
        ids, reward = self.text.encode_chat(history, tools), 0.0
        while turn := (yield Observation(episode.ticket, ids, reward, stop_strings=self.stops)):
            action = with_open_tag(self.text.decode(turn), self.text.open_thought(ids, history))
            self.pool.ask(episode, "step", action)
            observation, reward, done = yield None
            if done:
                return float(reward)
            new_messages = [{"role": "user", "content": observation}]
            ids = self.text.encode_reply_to(history, turn, new_messages, tools)
            history = [*history, {"role": "assistant", "content": action}, *new_messages]
        return 0.0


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


@dataclass
class ToolLoop:
    pool: EpisodePool
    schemas: list[Schema]
    barrier: GroupBarrier
    text: Text
    stops: list[str]
    format: str
    reasoning: bool

    def check(self, example: Example) -> None:
        self.barrier.scorer.check(example)

    def run_episode(self, episode: Episode) -> EpisodeCoroutine:
        self.barrier.join(episode)
        try:
            completion, sampled = yield from self._converse(episode)
            self.pool.release(episode)  # Others of its group may be waiting for a process.
            self.barrier.end(episode, completion, sampled)
            reward: float = yield None
        finally:  # Reached too when the coroutine is dropped.
            self.barrier.leave(episode)
        return reward

    def _converse(
        self, episode: Episode
    ) -> Generator[Observation | None, Any, tuple[list[Message], list[int]]]:
        """Returns the messages after the prompt, and the policy's ids."""
        history, tools = episode.messages, self._tools_for(episode.example)
        ids = self.text.encode_chat(history, tools, tool_format=self.format)
        completion: list[Message] = []
        sampled: list[int] = []
        while turn := (yield Observation(episode.ticket, ids, stop_strings=self.stops)):
            reply = self._read(turn, tools, self.text.open_thought(ids, history))
            sampled += turn
            completion.append(said := _assistant_message(reply))
            if not reply.calls and not reply.malformed:
                break
            results = yield from self._run(episode, reply)
            completion += results
            ids = self.text.encode_reply_to(history, turn, results, tools, None, self.format)
            history = [*history, said, *results]
        return completion, sampled

    def _tools_for(self, example: Example) -> list[Schema]:
        """The recipe's, then any others that the row lists."""
        names = {function_of(tool)["name"] for tool in self.schemas}
        listed = read_tools(example.columns) or []
        return self.schemas + [tool for tool in listed if function_of(tool)["name"] not in names]

    def _read(self, turn: list[int], tools: list[Schema], open_tag: str) -> Reply:
        written = with_open_tag(self.text.decode(turn), open_tag)
        in_thought = opens_thought(open_tag)
        return parse_reply(
            written, self.format, tools, reasoning=self.reasoning, in_thought=in_thought
        )

    def _run(self, episode: Episode, reply: Reply) -> Generator[None, Any, list[Message]]:
        outputs = []
        if reply.calls:
            self.pool.ask(episode, "run", [tuple(call) for call in reply.calls])
            outputs = yield None
        results = [
            {"role": "tool", "name": call.name, "content": output}
            for call, output in zip(reply.calls, outputs, strict=True)
        ]
        if reply.malformed:
            results.append({"role": "tool", "name": "", "content": _MALFORMED})
        return results


AgentLoop = EnvironmentLoop | ToolLoop


def _assistant_message(reply: Reply) -> Message:
    message: Message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [
            {"type": "function", "function": call._asdict()} for call in reply.calls
        ]
    return message
