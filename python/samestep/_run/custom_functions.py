"""The user's own loss and advantage. The engine calls them here, with arrays for tensors."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep._environments.rewards.calls import describe_error, read_signature
from samestep._environments.rewards.loaders import Loader, load_afresh, loader_for
from samestep._errors import InputError, RunError
from samestep._recipe import FUNCTION_KEYS, Recipe
from samestep._run.identity.objects import digest_object

Array = NDArray[Any]

_ALWAYS_GIVEN = "logprobs", "old_logprobs", "advantages"
_DIFFERENTIATED = "logprobs", "unfiltered_logprobs", "entropy"  # In the order of TokenLosses.
# A function that names one of these tensors takes over the term of that key.
_TERMS = {
    "reference_logprobs": "reference_policy_kl_penalty",
    "sampler_logprobs": "use_importance_sampling_correction",
    "entropy": "entropy_bonus",
}
_COLUMNS = *_ALWAYS_GIVEN, *_TERMS, "unfiltered_logprobs", "sample_index"
_NONE = np.empty(0, np.float32)


class _Function:
    def __init__(self, kind: str, loader: Loader, own: Any) -> None:
        """`own` is the object that was passed, if that is to be called and not a copy."""
        self._subject = f"The {kind} {loader.name}"
        try:
            self._function = own if callable(own) else load_afresh(loader)
            self.signature = read_signature(loader.name, self._function)
        except Exception as error:
            raise InputError(f"{self._subject} raised {describe_error(error)}") from error

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except BaseException as error:
            raise RunError(f"{self._subject} raised {describe_error(error)}") from None

    def _check(self, values: Any, count: int, unit: str) -> None:
        import torch

        if not isinstance(values, torch.Tensor) or values.shape != (count,):
            is_tensor = isinstance(values, torch.Tensor)
            found = f"the shape {[*values.shape]}" if is_tensor else reprlib.repr(values)
            raise RunError(
                f"{self._subject} returned {found}, not a tensor with a value for each of "
                f"{count} {unit}."
            )


class Loss(_Function):
    def __init__(self, loader: Loader, own: Any = None) -> None:
        super().__init__("loss", loader, own)
        self.loader = loader
        if unknown := [name for name in self.signature.required if name not in _COLUMNS]:
            offered = ", ".join(_COLUMNS)
            raise InputError(f"{self._subject} requires {unknown[0]!r}. It can have {offered}.")
        given = filter(self.signature.accepts, _ALWAYS_GIVEN)
        self.reads = {*given, *(name for name in self.signature.named if name in _COLUMNS)}

    def __call__(self, columns: dict[str, Array], weights: Array) -> tuple[Array, ...]:
        """Each token's loss, then the gradients of their weighted sum. One of zeros is empty."""
        import torch

        tensors = {name: torch.from_numpy(columns[name]) for name in self.reads}
        leaves = {
            name: tensors[name].requires_grad_() for name in _DIFFERENTIATED if name in tensors
        }
        with self._blamed(), torch.enable_grad():
            values = self._function(**tensors)
            self._check(values, len(weights), "tokens")
            if not (values.requires_grad or values.any()):  # As for a batch without advantages.
                return np.zeros_like(weights), *(_NONE for _ in _DIFFERENTIATED)
            if not values.requires_grad:
                raise RunError(
                    f"{self._subject} does not depend on logprobs, so nothing is learnt."
                )
            total = (values * torch.from_numpy(weights).to(values.device)).sum()
            gradients = torch.autograd.grad(total, [*leaves.values()], allow_unused=True)
        found = {
            name: x.numpy() for name, x in zip(leaves, gradients, strict=True) if x is not None
        }
        arrays = (
            values.detach().cpu().float().numpy(),
            *(found.get(x, _NONE) for x in _DIFFERENTIATED),
        )
        if not all(np.isfinite(array).all() for array in arrays):
            raise RunError(f"{self._subject} or its gradient is not finite, so it was not applied.")
        return arrays


class Advantage(_Function):
    def __init__(self, loader: Loader, own: Any) -> None:
        super().__init__("advantage", loader, own)
        if self.signature.required[1:] or not self.signature.named:
            raise InputError(f"{self._subject} must take one argument, a group's rewards.")

    def __call__(self, rewards: Array) -> Array:
        import torch

        given = torch.tensor(rewards)
        with self._blamed():
            by_name = "rewards" in self.signature.named
            values = self._function(rewards=given) if by_name else self._function(given)
            values = torch.as_tensor(values) if isinstance(values, list | np.ndarray) else values
        self._check(values, len(rewards), "rewards")
        advantages: Array = values.detach().cpu().float().numpy()
        if not np.isfinite(advantages).all():
            raise RunError(
                f"{self._subject} returned {reprlib.repr(advantages.tolist())} for the rewards "
                f"{reprlib.repr(rewards.tolist())}. Equal rewards have a deviation of 0, so add a "
                "little to a divisor."
            )
        return advantages


@dataclass
class CustomFunctions:
    """bindings/custom_functions.cpp reads the first two."""

    loss: Loss | None = None
    advantage: Advantage | None = None
    original: Any = None  # The loss that was passed, if each of several ranks calls a copy of it.

    def __post_init__(self) -> None:
        self._digest = digest_object(self.original)

    def check_unchanged(self) -> None:
        """For after the user's `on_step`, whose changes would not reach the copies."""
        if digest_object(self.original) != self._digest:
            raise RunError(
                "on_step has changed a value that the loss reads, but on several ranks each calls "
                "a copy that was made at the start. Train in stages, with a call for each value."
            )


def load_functions(recipe: Recipe) -> tuple[Recipe, CustomFunctions]:
    """Also returns the recipe with what the engine needs to know about them."""
    named = {kind: code for kind, code in recipe.functions.items() if code}
    loaders = {kind: loader_for(x, FUNCTION_KEYS[kind], recipe.locate) for kind, x in named.items()}
    advantage = (
        Advantage(loaders["advantage"], named["advantage"]) if "advantage" in named else None
    )
    if not (loader := loaders.get("loss")):
        return recipe, CustomFunctions(advantage=advantage)
    is_alone = recipe.cluster["gpus_per_node"] * recipe.cluster["num_nodes"] == 1
    if loader.why_local and not is_alone:
        raise InputError(
            f"The loss {loader.name} cannot be copied for several ranks: {loader.why_local}. "
            "Create that object inside the function, or name the function as file.py:name."
        )
    loss = Loss(loader, named["loss"] if is_alone else None)
    functions = CustomFunctions(loss, advantage, None if is_alone else named["loss"])
    return _knowing(recipe, loss), functions


def _knowing(recipe: Recipe, loss: Loss) -> Recipe:
    settings = recipe.engine["loss_fn"] | {"function_reads": sorted(loss.reads)}
    taken = loss.reads - {"reference_logprobs"} if settings["use_kl_in_reward"] else loss.reads
    notices = [
        f"The loss {loss.loader.own_name} reads {name}, so loss_fn.{key} is not applied."
        for name, key in _TERMS.items()
        if name in taken and settings[key]
    ]
    engine = recipe.engine | {"loss_fn": settings}
    return replace(recipe, engine=engine, notices=recipe.notices + notices)
