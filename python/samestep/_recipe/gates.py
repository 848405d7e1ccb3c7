"""A recipe's gates. They are named, so that a recipe can replace or drop one that it inherits."""

from samestep._errors import InputError
from samestep._logs.gates import check_syntax
from samestep._recipe.settings import Settings


def read(s: Settings) -> dict[str, str]:
    gates = {str(name): gate for name, gate in s["gates"].items() if gate is not None}
    for name, gate in gates.items():
        s.convert(f"gates.{name}", "text", gate)
        try:
            check_syntax(gate)
        except InputError as error:
            raise s.error(f"gates.{name}", str(error)) from None
    return gates
