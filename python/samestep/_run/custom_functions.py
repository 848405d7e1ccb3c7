"""The user's own loss and advantage. The engine calls them here, with arrays for tensors."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep._environments.rewards.calls import describe_error, read_signature
from samestep._environments.rewards.loaders import Loader, loader_for
from samestep._errors import InputError, RunError
from samestep._recipe import FUNCTION_KEYS, Recipe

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
    def __init__(self, kind: str, loader: Loader) -> None:
        self._subject = f"The {kind} {loader.name}"
        try:
            self._function = loader.load()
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
    def __init__(self, loader: Loader) -> None:
        super().__init__("loss", loader)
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
    def __init__(self, loader: Loader) -> None:
        super().__init__("advantage", loader)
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


class CustomFunctions:
    """bindings/custom_functions.cpp reads its attributes."""

    def __init__(self, loss: Loader | None = None, advantage: Loader | None = None) -> None:
        self.loss = Loss(loss) if loss else None
        self.advantage = Advantage(advantage) if advantage else None
        self.loss_for_ranks: Loader | None = None  # For those that rank 0 starts.


def load_functions(recipe: Recipe) -> tuple[Recipe, CustomFunctions]:
    """Also returns the recipe with what the engine needs to know about them."""
    named = {kind: code for kind, code in recipe.functions.items() if code}
    loaders = {kind: loader_for(x, FUNCTION_KEYS[kind], recipe.locate) for kind, x in named.items()}
    # Here an object is called itself, and not a copy, so it can be debugged as any other.
    own = {
        kind: x._replace(load=partial(named.get, kind))
        for kind, x in loaders.items()
        if callable(named[kind])
    }
    functions = CustomFunctions(**loaders | own)
    functions.loss_for_ranks = loaders.get("loss")
    if not (loss := functions.loss):
        return recipe, functions
    settings = recipe.engine["loss_fn"] | {"function_reads": sorted(loss.reads)}
    notices = [
        f"The loss {loaders['loss'].own_name} reads {name}, so loss_fn.{key} is not applied."
        for name, key in _TERMS.items()
        if name in loss.reads and settings[key]
    ]
    engine = recipe.engine | {"loss_fn": settings}
    return replace(recipe, engine=engine, notices=recipe.notices + notices), functions
