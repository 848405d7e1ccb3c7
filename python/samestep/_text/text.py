"""A model's tokenizer with its chat template."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from samestep._errors import InputError
from samestep._text.batches import batched
from samestep._text.chats import Chat, Message, Prompt, Variables, prefill_of
from samestep._text.encoder import Encoder
from samestep._text.escaping import Escaper, unescaped
from samestep._text.files import TokenizerFiles, has_tokenizer, read_template
from samestep._text.masks import Passage, TurnFinder
from samestep._text.renderer import RENDERER
from samestep._text.replies.calls import format_taught_by
from samestep._text.replies.thoughts import open_tag
from samestep._text.roles import RoleAdapter
from samestep._text.template import ChatTemplate
from samestep._text.tokens import AddedTokens
from samestep._text.tool_fitting import fit_tools, uses_tools
from samestep._text.turns import text_after_turn

# A batch is large enough for the tokenizer's threads. Encoding takes a hundred times its size.
_BATCH_PROMPTS, _BATCH_CHARS = 256, 1 << 18
_ENDING_TOKENS = 16  # No template takes more to end a turn, or to open a thought.
# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Text:
    """`chat_template` is "default" for the tokenizer's own, None for plain text, Jinja source, or
    the path of a .jinja file. A `tool_format` is taught to a model whose template has no tools.

    A control token that appears in a message is encoded as ordinary text, unless it is in
    `TrustedText` or is a tag such as <think> in an assistant's message. A prompt that goes through
    no template keeps all its tokens.
    """

    def __init__(
        self,
        folder: Path,
        chat_template: str | None = "default",
        chat_template_kwargs: Variables | None = None,
    ) -> None:
        if chat_template and has_tokenizer(folder):
            RENDERER.start()
        self.folder = folder
        self.arguments = folder, chat_template, chat_template_kwargs  # For a copy in a child.
        self._files = files = TokenizerFiles(folder)
        self._backend = files.backend

        sources = files.templates
        if chat_template != "default":
            sources = {"default": read_template(chat_template)} if chat_template else {}
        if sources and "default" not in sources:
            raise InputError(
                f"{folder} has no default template. Set policy.tokenizer.chat_template."
            )
        self._template = ChatTemplate(sources, files.named_tokens | (chat_template_kwargs or {}))
        self.tool_format = format_taught_by("".join(sources.values()))
        self.is_models_template = bool(sources) and sources == files.templates

        every_source = [*files.templates.values(), *sources.values()]
        self._tokens = AddedTokens(self._backend, files.named_tokens.values(), every_source)
        self._encoder = Encoder(self._backend, self._tokens)
        bos = self._named_ids("bos_token")
        self._bos = bos if self._backend.encode("").ids[:1] == bos else []

    @property
    def eos_ids(self) -> list[int]:
        """The tokenizer's own end-of-sequence id. The model's config files may declare more."""
        return self._named_ids("eos_token")

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Conversations go through the template, ready for the reply; strings stay as they are."""
        return [
            self._with_bos(self._encoder.encode(p)) if isinstance(p, str) else self.encode_chat(p)
            for p in prompts
        ]

    def encode_chat(
        self,
        messages: list[Message],
        tools: list[Message] | None = None,
        template_kwargs: Variables | None = None,
        add_generation_prompt: bool = True,
        tool_format: str | None = None,
    ) -> list[int]:
        chat = Chat(messages, tools, template_kwargs, add_generation_prompt)
        return next(self.encode_chats([chat], tool_format))

    def encode_chats(
        self, chats: Iterable[Chat], tool_format: str | None = None
    ) -> Iterator[list[int]]:
        """In batches, and so in bounded memory. An error comes in place of its own chat's ids."""
        texts = self._render(chats, tool_format or self.tool_format)
        for batch in batched(texts, len, _BATCH_PROMPTS, _BATCH_CHARS):
            try:
                encoded: Iterable[list[int]] = self._encoder.encode_all(batch)
            except InputError:
                encoded = map(self._encoder.encode, batch)
            yield from encoded if self.is_models_template else map(self._with_bos, encoded)

    def encode_reply_to(
        self,
        history: list[Message],
        sampled_ids: Sequence[int],
        new_messages: list[Message],
        tools: list[Message] | None = None,
        template_kwargs: Variables | None = None,
        tool_format: str | None = None,
    ) -> list[int]:
        """The ids that follow the policy's turn, which itself follows `history`.

        Nothing before them is encoded again, so it does not matter that a template rewrites earlier
        turns, or that sampled ids are not those that their text would get.
        """
        chat = self._prepared(Chat(history, tools, template_kwargs))
        new_messages = self._roles.fit([*map(self._escaper.message, new_messages)], chat.messages)
        text = text_after_turn(chat, new_messages, self._template, tool_format or self.tool_format)
        ids = self._encoder.encode_after(sampled_ids, text)
        return self._without_sampled_ending(ids, sampled_ids)

    def render_turns(self, chat: Chat, skips_headers: bool) -> Passage:
        """The whole conversation, with a span for each of the assistant's turns."""
        try:
            return self._turns.render(next(self._fit([chat], self.tool_format)), skips_headers)
        except InputError as error:
            raise type(error)(unescaped(str(error))) from None

    def encode_passage(self, passage: Passage, add_bos: bool, add_eos: bool) -> list[int]:
        """A token in one of its spans is given as ~id. Nothing predicts the first token, and those
        after the last span teach nothing, so they are left out."""
        eos = self._files.named_tokens.get("eos_token")
        whole = passage.ending_with(eos) if add_eos and eos else passage
        ids, spans = self._encoder.encode_passage(whole)
        start = self._bos if add_bos and ids[:1] != self._bos else []
        for begin, end in spans:
            begin = max(begin, 1 - len(start))
            ids[begin:end] = [~id_ for id_ in ids[begin:end]]
        while ids and ids[-1] >= 0:
            ids.pop()
        if not ids:
            raise InputError("it has no token to train on. Remove the row.")
        return start + ids

    def digest(self) -> str:
        """Of all that decides how a text is encoded."""
        parts = self._backend.to_str(), self._template.sources, self._files.named_tokens
        return hashlib.sha256(
            repr((parts, self.arguments[2], self.is_models_template)).encode(errors="replace")
        ).hexdigest()

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def open_thought(self, prompt: Sequence[int], messages: list[Message]) -> str:
        """The tag of a thought that the prompt leaves open, or "". `messages` are what it holds."""
        prefill = prefill_of(messages)
        ending = prompt if prefill else prompt[-_ENDING_TOKENS:]
        return open_tag(self.decode(ending, keep_special=True), prefill)

    def token_bytes(self, token_id: int) -> bytes:
        """A token may hold part of a character, which decoding would replace."""
        if token_id in self._tokens.by_id:
            return str(self._tokens.by_id[token_id].content).encode()
        token = self._backend.id_to_token(token_id) or ""
        if self._is_byte_level and all(letter in _BYTE_OF for letter in token):
            return bytes(_BYTE_OF[letter] for letter in token)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        return token.replace("\u2581", " ").encode()

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """Tags such as <think> are part of a reply, even where they are special tokens."""
        kept = ids if keep_special else [id_ for id_ in ids if id_ not in self._tokens.hidden]
        text: str = self._backend.decode(kept, skip_special_tokens=False)
        return text

    def save(self, folder: Path) -> None:
        """Writes the tokenizer's files, with the template in use, for an exported model."""
        sources = self._template.sources
        if sources and self._bos and not self.is_models_template:
            sources = {"default": self._missing_bos() + sources["default"]}
        self._files.save(Path(folder), sources)

    def _render(self, chats: Iterable[Chat], tool_format: str) -> Iterator[str]:
        fitted = self._fit(chats, tool_format)
        for batch in batched(fitted, lambda chat: len(repr(chat)), _BATCH_PROMPTS, _BATCH_CHARS):
            for text in self._template.render_each(batch):
                if isinstance(text, InputError):
                    raise type(text)(unescaped(str(text)))
                yield text

    def _fit(self, chats: Iterable[Chat], tool_format: str) -> Iterator[Chat]:
        for chat in chats:
            if not chat.messages:
                raise InputError("the conversation is empty. Give it a message.")
            safe = self._prepared(chat)
            if not self._template.sources:
                safe = safe._replace(messages=chat.messages)
            yield fit_tools(safe, self._template, tool_format) if uses_tools(safe) else safe

    def _prepared(self, chat: Chat) -> Chat:
        safe = self._escaper.chat(chat)
        return safe._replace(messages=self._roles.fit(safe.messages))

    def _with_bos(self, ids: list[int]) -> list[int]:
        """A model's own template writes BOS if the model wants it. Other prompts get exactly one
        if the tokenizer starts texts with it."""
        return ids if ids[:1] == self._bos else self._bos + ids

    def _missing_bos(self) -> str:
        """Jinja that writes what `_with_bos` adds, as the template will be the export's own."""
        text = self._template.attempt(Chat([{"role": "user", "content": "Hello"}]))
        ids, bos = self._encoder.encode(text), self._files.named_tokens["bos_token"]
        if ids[:1] == self._bos:
            return ""
        # SentencePiece puts a space before a text, but may not after a token.
        space = "" if self._encoder.encode(bos + text) == self._bos + ids else " "
        return f"{{{{ bos_token }}}}{space}{{# The model was trained with it. #}}\n"

    def _without_sampled_ending(self, ids: list[int], sampled_ids: Sequence[int]) -> list[int]:
        """A policy that wrote the template's first added tokens has closed its turn itself."""
        written = [id_ for id_ in sampled_ids[-_ENDING_TOKENS:] if not self._is_space(id_)]
        ending: list[int] = []
        for length, id_ in enumerate(ids[:_ENDING_TOKENS], 1):
            if not self._is_space(id_):
                ending.append(id_)
                if id_ in self._tokens.by_id and written[-len(ending) :] == ending:
                    return ids[length:]
        return ids

    def _is_space(self, token_id: int) -> bool:
        return self.token_bytes(token_id).isspace()

    def _named_ids(self, name: str) -> list[int]:
        token = self._files.named_tokens.get(name)
        return [] if token is None else [self._backend.token_to_id(token)]

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._tokens)

    @cached_property
    def _turns(self) -> TurnFinder:
        return TurnFinder(self._template, self._files.named_tokens.get("eos_token"))

    @cached_property
    def _roles(self) -> RoleAdapter:
        return RoleAdapter(self._template, self._escaper)

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self._backend.decoder)
