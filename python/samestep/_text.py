"""Text to token ids and back. Every command goes through here, so all see the same ids."""

import re
from collections.abc import Sequence
from copy import deepcopy
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep._errors import InputError, NotFound
from samestep._files import read_text
from samestep._paths import find_path

Messages = list[dict[str, Any]]
Prompt = str | Messages
Options = dict[str, Any]

MAX_TEMPLATE_CHARS = 1 << 24  # Of a chat template's file, or a prompt's.

# Some templates (Llama 3.2, Granite) write today's date, which would change every prompt between a
# run and its resumption. They get the date that Llama's falls back on.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DATE = date(2024, 7, 26)
# Stands in for a text, to find its place in what a template writes. No template alters it.
_MARK = "\ue000{}\ue001"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_RESERVED = {"chat_template", "tokenize", "conversation", "tools"}
# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Text:
    """A model's tokenizer with its chat template.

    `chat_template` is "default" for the tokenizer's own, None for plain text, Jinja source, or the
    path of a .jinja file. As plain text, a conversation is its messages' contents run together.
    """

    def __init__(
        self,
        folder: Path,
        chat_template: str | None = "default",
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.folder = folder
        self._tokenizer = _load_tokenizer(folder)
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()

        bos = self._tokenizer.bos_token_id
        self._bos = [bos] if self._backend.encode("").ids[:1] == [bos] else []

        if chat_template != "default":
            self._tokenizer.chat_template = chat_template and _read_template(chat_template)
        source = self._tokenizer.chat_template or ""
        if isinstance(source, dict):  # Several, by name.
            source = source.get("default")
        if not isinstance(source, str):
            raise InputError(
                f"{folder} has no default template. Set policy.tokenizer.chat_template."
            )
        self._template = _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), source)
        self._template_kwargs = chat_template_kwargs or {}

    @property
    def eos_ids(self) -> list[int]:
        """The tokenizer's own end-of-sequence id. The model's config files may declare more."""
        eos = self._tokenizer.eos_token_id
        return [] if eos is None else [eos]

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Conversations go through the template, ready for the reply; strings stay as they are."""
        texts = [prompt if isinstance(prompt, str) else self._render(prompt) for prompt in prompts]
        return [self._with_bos(ids) for ids in _encode(self._backend, texts)]

    def encode_chat(
        self,
        messages: Messages,
        tools: Messages | None = None,
        template_kwargs: Options | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        options = dict(template_kwargs or {})
        if not add_generation_prompt:
            options["add_generation_prompt"] = False
        return self._with_bos(_encode(self._backend, [self._render(messages, tools, options)])[0])

    def encode_reply_to(
        self,
        history: Messages,
        sampled_ids: Sequence[int],
        new_messages: Messages,
        tools: Messages | None = None,
        template_kwargs: Options | None = None,
    ) -> list[int]:
        """The ids that follow the policy's turn, which itself follows `history`.

        Nothing before them is encoded again, so it does not matter that a template rewrites earlier
        turns, or that sampled ids are not those that their text would get.
        """
        hidden: list[str] = [""]
        turn = {"role": "assistant", "content": _MARK.format(0)}
        messages = [*history, turn, *(self._hide_tokens(each, hidden) for each in new_messages)]
        _, found, after = self._render(messages, tools, template_kwargs).rpartition(turn["content"])
        if not found:
            raise InputError(
                "the chat template leaves out earlier turns, so it cannot continue one."
            )
        ids: list[int] = []
        for index, piece in enumerate(_MARKS.split(after)):
            if index % 2:
                ids += _encode(self._plain_backend, [hidden[int(piece)]])[0]
            else:
                ids += _encode(self._backend, [piece])[0]
        return self._without_sampled_ending(ids, sampled_ids)

    def token_bytes(self, token_id: int) -> bytes:
        """A token may hold part of a character, which decoding would replace."""
        token = self._backend.id_to_token(token_id) or ""
        if token_id in self._added_tokens:
            return token.encode()
        if self._is_byte_level and all(letter in _BYTE_OF for letter in token):
            return bytes(_BYTE_OF[letter] for letter in token)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        return token.replace("\u2581", " ").encode()

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=not keep_special)
        return text

    def save(self, folder: Path) -> None:
        """Writes the tokenizer's files, with the template in use, for an exported model."""
        self._tokenizer.save_pretrained(folder)

    def _with_bos(self, ids: list[int]) -> list[int]:
        """It is added here and not by the tokenizer, which would add it after a template's too."""
        return ids if ids[:1] == self._bos else self._bos + ids

    @cached_property
    def _added_tokens(self) -> dict[int, Any]:
        added: dict[int, Any] = self._backend.get_added_tokens_decoder()
        return added

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self._backend.decoder)

    @cached_property
    def _plain_backend(self) -> Any:
        """Reads special tokens as the letters that spell them."""
        backend = deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend

    def _hide_tokens(self, message: dict[str, Any], hidden: list[str]) -> dict[str, Any]:
        """A tool's output must not be able to end its own message, and begin another."""
        content = message.get("content")
        tokens = (token.content for token in self._added_tokens.values() if token.special)
        if not isinstance(content, str) or not (
            _MARKS.search(content) or any(token in content for token in tokens)
        ):
            return message
        hidden.append(content)
        return message | {"content": _MARK.format(len(hidden) - 1)}

    def _without_sampled_ending(self, ids: list[int], sampled_ids: Sequence[int]) -> list[int]:
        """A policy that wrote the template's first special token has closed its turn itself."""
        for index, token in enumerate(ids):
            if token in self._added_tokens:
                return ids[index + 1 :] if list(sampled_ids[-1:]) == [token] else ids
            if self.decode([token]).strip():
                break
        return ids

    def _render(
        self, messages: Messages, tools: Messages | None = None, options: Options | None = None
    ) -> str:
        if not self._template:
            return "".join(message.get("content") or "" for message in messages)
        # Callers' options are the template's variables, and must not reach transformers' own.
        given = {name: value for name, value in (options or {}).items() if name not in _RESERVED}
        options = {"add_generation_prompt": True, **self._template_kwargs, **given}
        if tools:
            options["tools"] = tools
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"the chat template failed: {error}. "
                "Change the messages or policy.tokenizer.chat_template."
            ) from error
        return text


def _encode(backend: Any, texts: list[str]) -> list[list[int]]:
    try:
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    except (TypeError, UnicodeError) as error:
        raise InputError("the prompt holds half a surrogate pair. Remove it.") from error
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer cannot encode the prompt: {error}") from error
    return [encoding.ids for encoding in encodings]


def has_tokenizer(folder: Path) -> bool:
    vocabularies = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return any((folder / name).is_file() for name in vocabularies)


def _load_tokenizer(folder: Path) -> Any:
    # Given only a config.json, transformers makes up an empty vocabulary without complaint.
    if not has_tokenizer(folder):
        raise NotFound(f"{folder} has no tokenizer.json. Add it, or set policy.tokenizer.name.")

    from transformers import AutoTokenizer

    try:
        _refuse_other_loaders(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"The tokenizer in {folder} cannot be loaded: {cause}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer in {folder} is not supported. Give it a tokenizer.json.")
    tokenizer.init_kwargs.pop("auto_map", None)  # It names code files, which are not exported.
    return tokenizer


def _refuse_other_loaders(folder: Path) -> None:
    """transformers loads with whichever of its classes the folder names, and does not pass
    trust_remote_code on. AutoConfig, for one, would then offer to run the folder's code."""
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase
    from transformers.models.auto import tokenization_auto as auto

    config, _ = PreTrainedConfig.get_config_dict(folder)
    names = [each.get("tokenizer_class") for each in (config, auto.get_tokenizer_config(folder))]
    names.append(auto.TOKENIZER_MAPPING_NAMES.get(config.get("model_type", "")))
    for name in filter(None, names):
        loader = auto.tokenizer_class_from_name(name)
        if loader is None or getattr(loader, "is_dummy", False):  # Unknown, or not installed.
            continue
        if not (isinstance(loader, type) and issubclass(loader, PreTrainedTokenizerBase)):
            raise InputError(f"{name} is not a tokenizer. Set tokenizer_class: TokenizersBackend.")


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    path = find_path(template)
    if path is None:
        raise InputError(
            f"policy.tokenizer.chat_template: {template!r} is neither Jinja nor a readable file. "
            "Give default, null, a template, or the path of a .jinja file."
        )
    return read_text(path, MAX_TEMPLATE_CHARS)
