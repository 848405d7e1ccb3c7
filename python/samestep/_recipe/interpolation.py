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

from samestep._recipe.document import Budget, Document, Tree, merge, texts
from samestep._recipe.kinds import convert

_RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
_ENDLESS = "the references form a loop, or too long a chain; write the value out"
_CALL = "${samestep.metered:%d}"
_QUOTED_CALL = re.compile(r"'\$\{samestep\.metered:(\d+)\}'")
_FRAMES_A_CALL = 24  # Fewer than a whole reference takes, so that a loop still runs out of stack.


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


def escape(text: str) -> str:
    """Protects a literal `${` in an evaluated text from being evaluated again."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


class _Meter:
    """Charges a budget each time that one of a config's values with `${...}` is evaluated.

    OmegaConf has no limit of its own, and its only hook is a resolver. So the config holds a call
    of our resolver in the value's place, and the resolver swaps the text back in to evaluate it.
    """

    # Resolvers are global, so a call finds its meter by the id of its config.
    _alive: ClassVar[WeakValueDictionary[int, "_Meter"]] = WeakValueDictionary()

    def __init__(self, tree: Tree, config: DictConfig) -> None:
        self._alive[id(config)], self._budget = self, Budget()
        self._values = list(_interpolations(tree, config))
        for number, (holder, name, _) in enumerate(self._values):
            holder[name] = _CALL % number

    @classmethod
    def resolve(cls, number: int, *, _root_: Any) -> Any:
        # The stack that this detour takes must not shorten the longest chain of references.
        sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_A_CALL)
        try:
            return cls._alive[id(_root_)]._evaluate(number)
        finally:
            sys.setrecursionlimit(sys.getrecursionlimit() - _FRAMES_A_CALL)

    def _evaluate(self, number: int) -> Any:
        holder, name, written = self._values[number]
        self._charge(references=written.count("${"))
        holder[name] = written
        try:
            value = holder[name]
        finally:
            holder[name] = _CALL % number
        if isinstance(value, str):
            # A list or a map that is spliced into a text shows its members as they were written.
            value = _QUOTED_CALL.sub(lambda call: repr(self._values[int(call[1])][2]), value)
            self._charge(references=value.count("${"))  # oc.decode can make these real again.
        text = str(value)  # For a map or a list, this does not evaluate the members.
        self._charge(characters=len(text), values=text.count(",") * OmegaConf.is_config(value))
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


def _within_reach(defaults: dict[str, Any], tree: Tree) -> dict[str, Any]:
    """The defaults that a reference can read. OmegaConf is slow to take in all the others."""
    if any("${" in text for _, text in texts("", tree)):
        return defaults  # The user's references may be relative, or computed.
    named = set(re.findall(r"\$\{([\w.]+)\}", str(defaults)))
    return {key: value for key, value in defaults.items() if key in named}


class Interpolator:
    def __init__(self, document: Document, defaults: dict[str, Any]) -> None:
        for name, operation in _RESOLVERS.items():
            OmegaConf.register_new_resolver(name, partial(_arithmetic, operation), replace=True)
        OmegaConf.register_new_resolver("samestep.metered", _Meter.resolve, replace=True)
        self._document = document
        self._evaluated: dict[str, Any] = {}
        tree = with_defaults(document.tree, _within_reach(defaults, document.tree))
        try:
            self._config = OmegaConf.create(tree)
        except OmegaConfBaseException as error:
            raise document.blame(error) from None
        self._meter = _Meter(tree, self._config)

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
        """Evaluates a built-in default, whose references all name a key in full."""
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
