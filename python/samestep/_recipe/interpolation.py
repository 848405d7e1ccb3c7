"""Evaluates `${...}` in a recipe, against the recipe itself and the built-in defaults."""

import operator
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from samestep._recipe.budget import Budget
from samestep._recipe.document import Document, Tree, merge
from samestep._recipe.kinds import convert

_RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
_ENDLESS = "the references form a loop, or too long a chain; write the value out"


def _arithmetic(operation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if operation is operator.mul and not all(isinstance(x, int | float | str) for x in (a, b)):
        raise ValueError("mul takes two numbers")  # Python would repeat a list without limit.
    # Text is converted first, or "4" from ${oc.env:...} times 2 would be "44".
    result = operation(*(convert("natural|number", x) if type(x) is str else x for x in (a, b)))
    if isinstance(result, int) and abs(result) > sys.float_info.max:
        raise ValueError("too large a number")
    return result


def nest(flat: dict[str, Any]) -> Tree:
    """Turns dotted keys into nested maps."""
    tree: Tree = {}
    for key, value in flat.items():
        *sections, last = key.split(".")
        holder = tree
        for name in sections:
            holder = holder.setdefault(name, {})
        holder[last] = value
    return tree


def with_defaults(tree: Tree, defaults: dict[str, Any]) -> Tree:
    """Fills in `tree` from dotted `defaults`. A null section is an empty one."""
    filled: Tree = merge(nest(defaults), tree, lambda old, new: type(old) is dict and new is None)
    return filled


def escape(value: Any) -> Any:
    """Protects literal `${` in evaluated values from being evaluated again."""
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    if isinstance(value, str):
        *heads, tail = value.split("${")
        doubled = (head + "\\" * (len(head) - len(head.rstrip("\\"))) for head in heads)
        return "\\${".join([*doubled, tail])
    return value


def _meter(tree: Any, config: Any, budget: Budget) -> None:
    """Charges for each `${...}` in this config. OmegaConf has no limit, no cache and no hook, so
    the method by which each map or list evaluates its members is shadowed on that object."""
    resolve = config.resolve_parse_tree

    def charge(**amounts: int) -> None:
        if excess := budget.overdrawn_by(**amounts):
            raise InterpolationResolutionError(excess)

    def metered(parse_tree: Any, **context: Any) -> Any:
        charge(references=parse_tree.getText().count("${"))
        value = resolve(parse_tree=parse_tree, **context)
        text = str(value)  # Of a map or a list, without evaluating it.
        charge(characters=len(text), values=text.count(",") * OmegaConf.is_config(value))
        return value

    vars(config)["resolve_parse_tree"] = metered
    for name, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(child, dict | list):
            _meter(child, config[name], budget)


class Interpolator:
    def __init__(self, document: Document, defaults: dict[str, Any]) -> None:
        for name, operation in _RESOLVERS.items():
            OmegaConf.register_new_resolver(name, partial(_arithmetic, operation), replace=True)
        self._document = document
        self._evaluated: dict[str, Any] = {}
        tree = with_defaults(document.tree, defaults)
        try:
            self._config = OmegaConf.create(tree)
        except OmegaConfBaseException as error:
            raise document.blame(error) from None
        _meter(tree, self._config, Budget())

    def user_tree(self) -> Tree:
        """The keys that the user set, evaluated."""
        try:
            tree: Tree = self._evaluate(self._document.tree, self._config)
        except MissingMandatoryValue as error:
            error.args = ("is ???, so it must be given a value",)
            raise self._document.blame(error) from None
        except OmegaConfBaseException as error:
            if unset := re.search(r"Environment variable '(.*?)' not found", str(error)):
                error.args = (f"reads the environment variable {unset[1]}, which is not set",)
            elif "RecursionError" in str(error):
                error.args = (_ENDLESS,)
            raise self._document.blame(error) from None
        except RecursionError:
            raise self._document.error("${...}", _ENDLESS) from None
        return tree

    def default(self, value: Any) -> Any:
        """Evaluates a built-in default, whose references are all absolute."""
        if not (isinstance(value, str) and "${" in value):
            return value
        if value not in self._evaluated:  # OmegaConf's parser is slow.
            self._config["_default_"] = value
            try:
                self._evaluated[value] = self._config["_default_"]
            except OmegaConfBaseException as error:
                raise self._document.blame(error) from None
        return self._evaluated[value]

    def _evaluate(self, written: Any, node: Any) -> Any:
        if written is None or not OmegaConf.is_config(node):
            return None if written is None else node
        if isinstance(written, dict) and isinstance(node, DictConfig):
            return {name: self._evaluate(item, node[name]) for name, item in written.items()}
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
