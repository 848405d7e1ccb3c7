"""Gates: conditions on a run's metrics, in the language of NeMo RL's test scripts.

`data["train/loss"]` is a series, and `data["train/loss"]["40"]` is its value at step 40. A gate may
use arithmetic, comparisons, and, or, not, and _FUNCTIONS. It is interpreted, never run as Python.
It fails, even under `not`, on a missing metric or step, an empty window, a NaN or a division by 0.
"""

import ast
import math
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from inspect import signature
from pathlib import Path
from typing import Any

from samestep._errors import InputError
from samestep._logs.series import Metrics, Series, from_rows, load_metrics

_MAX_CHARACTERS = 2000
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Verdict:
    expression: str
    passed: bool
    detail: str  # What was measured, or why nothing could be.


def check(path: str | Path, expressions: Sequence[str]) -> list[Verdict]:
    """Judges each gate. Raises InputError, judging none, if one of them is malformed."""
    for expression in expressions:
        check_syntax(expression)
    metrics = load_metrics(path)
    return [judge_one(expression, metrics) for expression in expressions]


def judge(gates: Mapping[str, str], rows: Sequence[Mapping[str, Any]]) -> dict[str, Verdict]:
    """Judges named gates on the rows of a metrics.jsonl."""
    metrics = from_rows(("metrics.jsonl", row) for row in rows) if gates else {}
    return {name: judge_one(gate, metrics) for name, gate in gates.items()}


def _values(series: Any) -> list[float]:
    if not isinstance(series, dict) or any(isinstance(x, dict) for x in series.values()):
        raise ValueError('this function needs a series, such as data["train/loss"]')
    return list(series.values())


def _window(series: Series, start: float, end: float) -> list[float]:
    """Excludes `end`. A negative start, or an end of 0 or less, counts back from the end."""
    after_last = max(map(int, series)) + 1 if _values(series) else 1
    start, end = start + after_last * (start < 0), end + after_last * (end <= 0)
    values = [value for step, value in series.items() if start <= int(step) < end]
    if not values:
        raise ValueError(f"the series has no step from {start:g} up to {end:g}")
    return values


def _mean(
    series: Series, range_start: float = 1, range_end: float = 0, ignore_top_p: float = 0.0
) -> float:
    if not 0 <= ignore_top_p <= 1:
        raise ValueError("ignore_top_p must be from 0 to 1")
    values = sorted(_window(series, range_start, range_end))
    return statistics.mean(values[: max(1, int(len(values) * (1 - ignore_top_p)))])


def _median(series: Series, range_start: float = 1, range_end: float = 0) -> float:
    return statistics.median(_window(series, range_start, range_end))


def _ratio_above(series: Series, threshold: float) -> float:
    values = _values(series)
    return sum(value >= threshold for value in values) / len(values) if values else 0.0


_STATISTICS: dict[str, Callable[..., float]] = {
    "min": lambda series: min(_window(series, 0, 0)),
    "max": lambda series: max(_window(series, 0, 0)),
    "mean": _mean,
    "median": _median,
    "ratio_above": _ratio_above,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {**_STATISTICS, "len": len, "abs": abs}

# Arithmetic is in floats, so a huge power overflows at once instead of filling the memory.
_ARITHMETIC: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_COMPARISONS: dict[type, tuple[str, Callable[[Any, Any], bool]]] = {
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.In: ("in", lambda key, keys: key in keys),
    ast.NotIn: ("not in", lambda key, keys: key not in keys),
}


def check_syntax(expression: str) -> ast.expr:
    try:
        if len(expression) > _MAX_CHARACTERS:
            raise ValueError(f"it is longer than {_MAX_CHARACTERS} characters")
        tree = ast.parse(expression.strip(), mode="eval").body
        _validate(tree, 0)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else error
        raise InputError(f"the gate {expression[:200]!r} is malformed: {problem}") from None
    return tree


def _validate(node: ast.expr, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it nests more than {_MAX_DEPTH} deep")
    for operand in _operands(node):
        _validate(operand, depth + 1)


def _operands(node: ast.expr) -> list[ast.expr]:
    """The grammar: what each kind of expression holds. Raises ValueError for any other kind."""
    match node:
        case ast.Constant(int() | float() | str()) | ast.Name("data"):
            return []
        case ast.Subscript(value, key):
            return [value, key]
        case ast.UnaryOp(ast.Not() | ast.UAdd() | ast.USub(), operand):
            return [operand]
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return [left, right]
        case ast.BoolOp(_, values):
            return values
        case ast.Compare(left, ops, rights) if all(type(op) in _COMPARISONS for op in ops):
            return [left, *rights]
        case ast.Call(ast.Name(name), args, keywords) if name in _FUNCTIONS:
            try:
                signature(_FUNCTIONS[name]).bind(*args, **{k.arg or "**": k for k in keywords})
            except TypeError as error:
                raise ValueError(f"{name}: {error}") from None
            return [*args, *(keyword.value for keyword in keywords)]
    allowed = f"data[...], arithmetic, comparisons and {', '.join(_FUNCTIONS)}"
    raise ValueError(f"{ast.unparse(node)[:80]} is not allowed; a gate may use {allowed}")


def judge_one(expression: str, metrics: Metrics) -> Verdict:
    tree, evaluator = check_syntax(expression), _Evaluator(metrics)
    try:
        value = evaluator.evaluate(tree)
    except (ArithmeticError, TypeError, ValueError) as error:  # It has no value on these metrics.
        return Verdict(expression, False, str(error))
    return Verdict(expression, bool(value), "; ".join(evaluator.measured) or _show(value))


class _Evaluator:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.measured: list[str] = []  # Each comparison, with values in place of its operands.

    def evaluate(self, node: ast.expr) -> Any:
        value = self._evaluate(node)
        # A NaN would otherwise pass `!=`, and any comparison under `not`.
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"{ast.unparse(node)} is NaN")
        return value

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Subscript(holder, key):
                return _look_up(self.evaluate(holder), self.evaluate(key), ast.unparse(holder))
            case ast.UnaryOp(ast.Not(), operand):
                return not self.evaluate(operand)
            case ast.UnaryOp(op=op) | ast.BinOp(op=op):
                return _ARITHMETIC[type(op)](*map(self._number, _operands(node)))
            case ast.BoolOp(logic, operands):
                for operand in operands:
                    result = self.evaluate(operand)
                    if bool(result) == isinstance(logic, ast.Or):
                        break
                return result
            case ast.Compare():
                return self._compare(node)
            case ast.Call(ast.Name(name)):
                return self._call(name, node)
        return self._metrics  # The grammar leaves only the name `data`.

    def _number(self, node: ast.expr) -> float:
        value = self.evaluate(node)
        if not isinstance(value, int | float):
            raise ValueError(f"{ast.unparse(node)} is {_show(value)}, not a number")
        return float(value)

    def _compare(self, node: ast.Compare) -> bool:
        left = self.evaluate(node.left)
        shown, holds = _show(left), True
        for op, operand in zip(node.ops, node.comparators, strict=True):
            symbol, test = _COMPARISONS[type(op)]
            right = self.evaluate(operand)
            shown += f" {symbol} {_show(right)}"
            if "in" not in symbol and (isinstance(left, dict) or isinstance(right, dict)):
                raise ValueError(f"{shown}: pick a step, or use min, max, mean or median")
            holds, left = test(left, right), right
            if not holds:
                break
        self.measured.append(shown)
        return holds

    def _call(self, name: str, node: ast.Call) -> Any:
        args = [self.evaluate(arg) for arg in node.args]
        keywords = {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords}
        if name in _STATISTICS:
            # Check the whole series, because min, sorting and ignore_top_p could each hide a NaN.
            series = args[0] if args else keywords["series"]
            for step, value in zip(series, _values(series), strict=True):
                if math.isnan(value):
                    raise ValueError(f"{ast.unparse(node)}: step {step} is NaN")
        return _FUNCTIONS[name](*args, **keywords)


def _look_up(holder: Any, key: Any, name: str) -> Any:
    if not isinstance(holder, dict):
        raise ValueError(f"{name} is {_show(holder)}, which has no keys")
    if key in holder:
        return holder[key]
    if not isinstance(key, str):
        hint = f'; keys are strings, as in ["{_show(key)}"]'
    elif holder and all(step.isdecimal() for step in holder):
        hint = f"; its steps run from {min(holder, key=int)} to {max(holder, key=int)}"
    else:
        hint = "".join(f"; did you mean {guess!r}?" for guess in get_close_matches(key, holder, 1))
    raise ValueError(f"{name} has no key {key!r}{hint}")


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return f"<{len(value)} keys>"
    return f"{value:.10g}" if isinstance(value, float) else repr(value)
