"""A folder's tokenizer files: reading them, and writing them for an exported model."""

import json
from pathlib import Path
from typing import Any

from samestep._core.paths import find_path
from samestep._errors import InputError, NotFound
from samestep._files import read_text

MAX_TEMPLATE_CHARS = 1 << 24  # The longest chat template file or prompt file.

# The class that takes tokenizer.json as it is, by the name that transformers 4 and 5 both know.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
# Settings that name code, that tokenizer.json has taken over, or that an export states afresh.
_NOT_EXPORTED = {
    *("auto_map", "processor_class", "backend", "is_local", "local_files_only", "_commit_hash"),
    *("name_or_path", "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file"),
    *("add_bos_token", "add_eos_token", "split_special_tokens", "legacy", "from_slow"),
    *("chat_template", "extra_special_tokens", "model_specific_special_tokens"),
}


def has_tokenizer(folder: Path) -> bool:
    vocabularies = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return any((folder / name).is_file() for name in vocabularies)


class TokenizerFiles:
    """They are read once, since the folder may be a checkpoint that is pruned during the run."""

    def __init__(self, folder: Path) -> None:
        # Given only a config.json, transformers makes up an empty vocabulary without complaint.
        if not has_tokenizer(folder):
            raise NotFound(f"{folder} has no tokenizer.json. Add it, or set policy.tokenizer.name.")
        from transformers.models.auto.tokenization_auto import get_tokenizer_config

        try:
            self._config = get_tokenizer_config(folder)
            self._tokenizer = _load(folder)
            self.backend = self._tokenizer.backend_tokenizer
            path = folder / "tokenizer.json"
            self._json = path.read_bytes() if path.is_file() else self.backend.to_str().encode()
            self.named_tokens: dict[str, Any] = self._tokenizer.special_tokens_map  # As eos_token.
            self.templates = _templates(self._tokenizer.chat_template, folder)
        except Exception as error:  # The tokenizers library raises plain Exception.
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"The tokenizer in {folder} cannot be loaded: {cause}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = False

    def save(self, folder: Path, templates: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self._json)
        config = json.dumps(self._exported_config(), indent=2, ensure_ascii=False)
        (folder / "tokenizer_config.json").write_text(f"{config}\n", "utf-8")
        for name, source in templates.items():
            path = folder / "chat_template.jinja"
            if name != "default":
                path = folder / "additional_chat_templates" / f"{name}.jinja"
            path.parent.mkdir(exist_ok=True)
            path.write_text(source, "utf-8")

    def _exported_config(self) -> dict[str, Any]:
        """What a model's own class would have assumed is written out."""
        tokenizer = self._tokenizer
        added = sorted(self.backend.get_added_tokens_decoder().items())
        named = self.named_tokens
        custom = named.keys() - {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES}  # Such as image_token.
        kept = {key: value for key, value in self._config.items() if key not in _NOT_EXPORTED}
        stated = {
            "tokenizer_class": _GENERIC_CLASS,
            "added_tokens_decoder": {str(id_): token.__getstate__() for id_, token in added},
            "additional_special_tokens": [*map(str, tokenizer.extra_special_tokens)],
            "extra_special_tokens": {name: named[name] for name in sorted(custom)},
            # transformers 4 imposes this on the pre-tokenizer.
            "add_prefix_space": getattr(self.backend.pre_tokenizer, "add_prefix_space", False),
            "model_input_names": ["input_ids", "attention_mask"],
            "padding_side": tokenizer.padding_side,
        }
        return kept | named | stated


def read_template(template: str) -> str:
    """policy.tokenizer.chat_template's source."""
    if "{{" in template or "{%" in template:
        return template
    path = find_path(template)
    if path is None:
        raise InputError(
            f"policy.tokenizer.chat_template: {template!r} is neither Jinja nor a readable file. "
            "Give default, null, a template, or the path of a .jinja file."
        )
    return read_text(path, MAX_TEMPLATE_CHARS)


def _load(folder: Path) -> Any:
    """A model's own class rebuilds the tokenizer from its vocabulary, and may split text otherwise
    than tokenizer.json says. So it is asked only for the special tokens that it assumes."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    _refuse_other_loaders(folder)
    own = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if type(own) is PreTrainedTokenizerFast:
        return own
    if not (folder / "tokenizer.json").is_file():
        if not hasattr(own, "backend_tokenizer"):
            raise InputError("its class is not supported. Give it a tokenizer.json.")
        return own
    generic = PreTrainedTokenizerFast.from_pretrained(folder, padding_side=own.padding_side)
    for name, token in own.special_tokens_map.items():
        is_known = generic.backend_tokenizer.token_to_id(token) is not None
        if is_known and name not in generic.special_tokens_map:
            generic.add_special_tokens({name: token})
    return generic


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


def _templates(found: Any, folder: Path) -> dict[str, str]:
    """By name. A processor keeps its template in chat_template.json, where no tokenizer looks."""
    if not found and (path := folder / "chat_template.json").is_file():
        found = json.loads(read_text(path, MAX_TEMPLATE_CHARS))["chat_template"]
    templates = found if isinstance(found, dict) else {"default": found} if found else {}
    for name, source in templates.items():
        if not isinstance(source, str) or "/" in name:  # An export names a file after it.
            raise InputError(f"its chat template {name!r:.60} is not a plain name with a text.")
    return templates
