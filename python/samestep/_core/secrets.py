"""Recognises secrets, and keeps those that this process has read out of its messages."""

import os
import re

HIDDEN = "(hidden)"
TYPED = "???"  # Replaces a secret typed into a recipe. OmegaConf reads it as a missing value.

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_VARIABLE_WORDS = {
    *("key", "keys", "apikey", "token", "secret", "password", "passwd", "pass", "pw", "passphrase"),
    *("credential", "credentials", "auth", "authorization", "bearer", "cookie", "pat", "dsn"),
}
_SETTING = re.compile(
    r"(hf|hub|access|auth|api|bearer)[_-]?token$|(api|access|private)[_-]?keys?$"
    r"|secret|password|authorization",
    re.IGNORECASE,
)
_ISSUED = re.compile(r"\b(Bearer )?(sk|hf|gh[a-z]|xox[a-z])[_-](?=\S*[A-Z\d])[\w-]{16,}")
_CREDENTIAL = re.compile(r"(sk|hf|gh[a-z]|xox[a-z])[_-]\S+|[\w.=+-]*[A-Za-z\d]{20}[\w.=+-]*")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*(?=@)")
_URL_KEY = re.compile(r"([?&](?:(?:api|access)[_-]?)?(?:key|token|sig)=)[^&\s]+", re.IGNORECASE)
_SHORTEST = 8  # A shorter value, such as the placeholder "EMPTY", would blot out ordinary words.

_known: set[str] = set()


def is_secret_variable(name: str) -> bool:
    """Whether a variable's name has a word such as KEY or TOKEN."""
    return any(word.lower() in _VARIABLE_WORDS for word in _WORDS.findall(name))


def is_secret_setting(name: str) -> bool:
    """Stricter, since a recipe has keys such as input_key and eos_token."""
    return _SETTING.search(name) is not None


def looks_like_credential(value: str) -> bool:
    return bool(_CREDENTIAL.fullmatch(value[:256]) or without_logins(value) != value)


def is_secret_value(name: str, value: str) -> bool:
    """Whether a value in a recipe is a secret, judged by its name or by its look."""
    is_likely = is_secret_variable(name) and _CREDENTIAL.fullmatch(value[:256])
    return bool(value) and bool(is_secret_setting(name) or is_likely or _ISSUED.fullmatch(value))


def may_decide_rewards(name: str) -> bool:
    """Whether a name such as secret_word may belong to a task, and not to a credential."""
    return name.lower().startswith("secret") and not is_secret_variable(name[len("secret") :])


def without_logins(text: str) -> str:
    """Hides the name, password and key in a URL."""
    return _URL_KEY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))


def without_keys(error: str) -> str:
    """A server may quote a key that was typed into its client, which only its look gives away."""
    return _ISSUED.sub(HIDDEN, without_logins(error))


def remember_variables() -> None:
    """Remembers the environment's keys, which users' code may read and HTTP errors may quote."""
    for name, value in os.environ.items():
        if is_secret_variable(name) and len(value) >= 2 * _SHORTEST and not value.startswith("/"):
            remember(value)


def remember(secret: str) -> None:
    if len(secret) >= _SHORTEST:
        _known.add(secret)


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
