"""Encodes what a template wrote, with the control tokens that were escaped in it as plain text."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

from samestep._errors import InputError
from samestep._text.chats import NONCE
from samestep._text.escaping import ESCAPE, unescaped
from samestep._text.masks import Passage, Span
from samestep._text.tokens import AddedTokens


class Encoder:
    def __init__(self, backend: Any, tokens: AddedTokens) -> None:
        self._backend = backend
        self._tokens = tokens

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        usual = [text for text in texts if NONCE not in text]
        with _blaming_the_text():
            encoded = iter(self._backend.encode_batch_fast(usual, add_special_tokens=False))
            return [self._literal.encode(t) if NONCE in t else next(encoded).ids for t in texts]

    def encode_passage(self, passage: Passage) -> tuple[list[int], list[Span]]:
        """Its ids, and its spans in tokens. A token that is partly in a span belongs to it."""
        with _blaming_the_text():
            if NONCE in passage.text:
                return self._literal.encode_passage(passage)
            encoding = self._backend.encode(passage.text, add_special_tokens=False)
        return encoding.ids, [_in_tokens(encoding, span) for span in passage.spans]

    def encode_after(self, sampled: Sequence[int], text: str) -> list[int]:
        """Encodes text that continues `sampled`. On its own, SentencePiece would add a space."""
        last = self._tokens.by_id.get(sampled[-1]) if sampled else None
        before = last.content if last else "0"  # A digit merges with nothing that ends a turn.
        head, whole = self.encode_all([before, before + text])
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text)

    @cached_property
    def _literal(self) -> "_LiteralEncoder":
        return _LiteralEncoder(self._backend, self._tokens)


@contextmanager
def _blaming_the_text() -> Iterator[None]:
    try:
        yield
    except (TypeError, UnicodeError) as error:
        raise InputError("the prompt holds half a surrogate pair. Remove it.") from error
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer cannot encode the prompt: {error}") from error


def _in_tokens(encoding: Any, span: Sequence[int]) -> Span:
    tokens, place = range(len(encoding)), encoding.token_to_chars
    begin = bisect_right(tokens, span[0], key=lambda token: place(token)[1])
    return begin, bisect_left(tokens, span[1], key=lambda token: place(token)[0])


class _LiteralEncoder:
    """A tokenizer that knows the control tokens only by aliases, which no text can spell.

    It gets the whole text at once, with aliases for the tokens that are meant. Encoding in pieces
    would change the ids at every seam: merges, prefix spaces, and the spaces that a token strips.
    """

    def __init__(self, backend: Any, tokens: AddedTokens) -> None:
        from tokenizers import Tokenizer, models

        self._model = backend.model
        self._control = tokens.control
        self._unknown = self._model.token_to_id(getattr(self._model, "unk_token", None) or "<unk>")
        spellings = {id_: token.content for id_, token in tokens.by_id.items()}
        aliases = spellings | {id_: _alias(id_) for id_ in tokens.control}

        # It finds added tokens as the real tokenizer does, and makes one token of all between.
        self._finder = Tokenizer(models.WordLevel({NONCE: 0}, NONCE))
        self._aliased = Tokenizer(self._model)
        if backend.normalizer:
            self._finder.normalizer = self._aliased.normalizer = backend.normalizer
        if backend.pre_tokenizer:
            self._aliased.pre_tokenizer = backend.pre_tokenizer
        self._found_ids = _add(self._finder, tokens, spellings)
        self._real_ids = _add(self._aliased, tokens, aliases)

    def encode(self, text: str) -> list[int]:
        [encoding] = self._aliased.encode_batch_fast([self._with_aliases(text)])
        return [real for id_ in encoding.ids for real in self._real(id_)]

    def encode_passage(self, passage: Passage) -> tuple[list[int], list[Span]]:
        text, spans = passage
        encoding = self._aliased.encode(self._with_aliases(text))
        pieces = [self._real(id_) for id_ in encoding.ids]
        before = [0, *accumulate(map(len, pieces))]
        moved = ([len(self._with_aliases(text[:cut])) for cut in span] for span in spans)
        in_tokens = (_in_tokens(encoding, span) for span in moved)
        return [*chain(*pieces)], [(before[begin], before[end]) for begin, end in in_tokens]

    def _with_aliases(self, text: str) -> str:
        found = self._finder.encode(ESCAPE.sub("\ufffd", text))  # As long as the real text.
        text = unescaped(text)
        pieces, at = [], 0
        for found_id, (start, end) in zip(found.ids, found.offsets, strict=True):
            if (id_ := self._found_ids.get(found_id, -1)) in self._control:
                start = max(start, at)  # Neighbours may each strip the space between them.
                pieces += [text[at:start], text[start:end].replace(self._control[id_], _alias(id_))]
                at = end
        return "".join([*pieces, text[at:]])

    def _real(self, id_: int) -> list[int]:
        if id_ in self._real_ids:
            return [self._real_ids[id_]]
        if id_ in self._control and id_ != self._unknown:  # Its vocabulary has it as a word too.
            return [piece.id for c in self._control[id_] for piece in self._model.tokenize(c)]
        return [id_]


def _alias(id_: int) -> str:
    return f"<{NONCE}:{id_}>"


def _add(tokenizer: Any, tokens: AddedTokens, spellings: dict[int, str]) -> dict[int, int]:
    """Adds the tokens under these spellings, and gives the real id of each id that they get."""
    from tokenizers import AddedToken

    tokenizer.add_tokens(
        [
            AddedToken(**token.__getstate__() | {"content": spellings[id_]})
            for id_, token in tokens.by_id.items()
        ]
    )
    return {tokenizer.token_to_id(spelling): id_ for id_, spelling in spellings.items()}
