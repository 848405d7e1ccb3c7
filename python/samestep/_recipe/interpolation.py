"""Evaluates `${...}` in a recipe, against the recipe itself and the built-in defaults."""

import operator
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from samestep._recipe.document import Budget, Document, Tree, merge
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


class _Metered:
    """A value that holds `${...}`, and that is charged to a budget each time it is evaluated.

    OmegaConf has no limit of its own, and its only hook is a resolver. So the config holds a call
    of our resolver in the value's place, and the resolver swaps the text back in to evaluate it.
    """

    # Resolvers are global, so a call is looked up by its container's id and its number.
    _alive: ClassVar[WeakValueDictionary[tuple[int, int], "_Metered"]] = WeakValueDictionary()

    def __init__(self, number: int, holder: Any, name: Any, text: str, budget: Budget) -> None:
        self._holder, self._name, self._text, self._budget = holder, name, text, budget
        self._alive[id(holder), number] = self
        holder[name] = self._call = f"${{samestep.metered:{number}}}"

    @classmethod
    def resolve(cls, number: int, *, _parent_: Any) -> Any:
        return cls._alive[id(_parent_), number]._evaluate()

    def _evaluate(self) -> Any:
        self._charge(references=self._text.count("${"))
        self._holder[self._name] = self._text
        try:
            value = self._holder[self._name]
        finally:
            self._holder[self._name] = self._call
        text = str(value)  # For a map or a list, this does not evaluate the members.
        self._charge(characters=len(text), values=text.count(",") * OmegaConf.is_config(value))
        if isinstance(value, str):  # oc.decode can turn escaped references into real ones.
            self._charge(references=value.count("${"))
        return value

    def _charge(self, **amounts: int) -> None:
        if excess := self._budget.overdrawn_by(**amounts):
            raise InterpolationResolutionError(excess)


def _interpolations(tree: Any, config: Any) -> Iterator[tuple[Any, Any, str]]:
    """Each text that holds `${...}`, after its container in `config` and its name there."""
    for name, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(child, dict | list):
            yield from _interpolations(child, config[name])
        elif isinstance(child, str) and "${" in child:
            yield config, name, child


class Interpolator:
    def __init__(self, document: Document, defaults: dict[str, Any]) -> None:
        for name, operation in _RESOLVERS.items():
            OmegaConf.register_new_resolver(name, partial(_arithmetic, operation), replace=True)
        OmegaConf.register_new_resolver("samestep.metered", _Metered.resolve, replace=True)
        self._document = document
        self._evaluated: dict[str, Any] = {}
        tree = with_defaults(document.tree, defaults)
        try:
            self._config = OmegaConf.create(tree)
        except OmegaConfBaseException as error:
            raise document.blame(error) from None
        budget, found = Budget(), enumerate(_interpolations(tree, self._config))
        self._metered = [_Metered(number, *each, budget) for number, each in found]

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
