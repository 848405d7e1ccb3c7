"""Removes the secrets from a recipe before it is logged or shared."""

from typing import Any

from samestep._core.secrets import HIDDEN, TYPED, is_secret_setting, is_secret_value, without_logins


def without_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if isinstance(value, str):
        return HIDDEN if is_secret_setting(key) else without_logins(value)
    return value


def hide_as_in(recipe: Any, earlier: Any, key: str = "") -> Any:
    """Hides the secrets that 0.1.0 wrote into `earlier`, in the way that `recipe` hides them."""
    if isinstance(earlier, dict):
        known = recipe if isinstance(recipe, dict) else {}
        return {name: hide_as_in(known.get(name), x, str(name)) for name, x in earlier.items()}
    if isinstance(earlier, list):
        known = dict(enumerate(recipe)) if isinstance(recipe, list) else {}
        return [hide_as_in(known.get(index), x, key) for index, x in enumerate(earlier)]
    if not isinstance(earlier, str) or "${oc.env:" in earlier:
        return earlier
    if isinstance(recipe, str) and "${oc.env:" in recipe:
        return recipe
    return TYPED if is_secret_value(key, earlier) else without_logins(earlier)
