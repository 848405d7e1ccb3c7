"""A byte-level tokenizer for generated models: ids 0 to 255 are bytes, then the special tokens."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Qwen2's tokenizer class adds <|endoftext|> to a vocabulary that lacks it, so that is our EOS.
SPECIAL_TOKENS = ["<|endoftext|>", "<|bos|>", "<|system|>", "<|user|>", "<|assistant|>"]
EOS, BOS, SYSTEM, USER, ASSISTANT = range(256, 256 + len(SPECIAL_TOKENS))

CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _byte_symbols():
    """The byte-level alphabet: a printable byte stands for itself, the others for 256, 257..."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


def write_tokenizer(folder: Path) -> int:
    """Writes the tokenizer's files into `folder` and returns its vocabulary size."""
    vocabulary = {symbol: i for i, symbol in enumerate(_byte_symbols() + SPECIAL_TOKENS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|bos|>",
        "eos_token": "<|endoftext|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return len(vocabulary)
