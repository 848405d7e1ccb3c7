"""`env_vars`: variables for every process of a run. Values may be secrets, so none is shown."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from samestep._core.values import dig
from samestep._errors import InputError
from samestep._recipe import keys
from samestep._recipe.settings import Settings

# The trainers' maps are declared first, so their allocator settings win over the samplers'.
_MAPS = [key for key in keys.HONOURED if key.endswith(".env_vars")]
_ALLOCATOR = re.compile(r"PYTORCH_(CUDA_)?ALLOC_CONF")
# The loader and Python have read these before any recipe is.
_READ_AT_START = re.compile(r"LD_.*|PYTHON.*|MALLOC_.*|GLIBC_TUNABLES")
# These differ from rank to rank.
_LAUNCHERS = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(SLURM|TORCHELASTIC)_.*")
# Each of these modules reads some variables once, when it is imported.
_READ_ON_IMPORT = {
    "torch": re.compile(r"(G?OMP|KMP|MKL|ATEN|DNNL|ONEDNN|TORCH_CPP)_.*|CUDA_VISIBLE_DEVICES"),
    "huggingface_hub.constants": re.compile(r"HF_(?!TOKEN$).*"),
}
_READ_BY_CUDA = re.compile(rf"(CUDA|CUBLAS|NCCL|NVIDIA)_.*|{_ALLOCATOR.pattern}")

# These steer libraries. Any other variable is for the user's code, and so may decide rewards.
_OF_LIBRARIES = re.compile(
    r"(CU(DA|BLAS|DNN)|NCCL|NV[A-Z]*|(PY)?TORCH[A-Z]*|TRITON|VLLM|SGL(ANG)?|TRTLLM|NRL|RAY|UCX|FI|"
    r"GLOO|G?OMP|KMP|MKL|HF|TOKENIZERS|WANDB|SAMESTEP|LD|MALLOC)_.*|PYTHON.*|.*(HYBRID_?EP|NVL).*|"
    r"NUM_OF_.*|TMPDIR|(?i:.*_proxy)"
)


@dataclass(frozen=True)
class Variable:
    name: str
    value: str = field(repr=False)
    place: str = field(compare=False)  # What an error about it begins with.


def read(s: Settings) -> list[Variable]:
    """A rank may both train and sample, so the backends' maps are merged."""
    merged: dict[str, Variable] = {}
    for key in _MAPS:
        for variable in _entries(s, key):
            first = merged.setdefault(variable.name, variable)
            if first != variable and not _ALLOCATOR.fullmatch(variable.name):
                raise InputError(
                    f"{variable.place}: differs from {first.place}, and trainers and samplers "
                    "share their variables; give both one value"
                )
    return list(merged.values())


def identity(s: Settings) -> dict[str, str]:
    """Uses names that belong to no backend, since a resumed run may change its backends."""
    own = (each for each in read(s) if not _OF_LIBRARIES.fullmatch(each.name))
    return {f"policy.env_vars.{each.name}": each.value for each in own}


def _entries(s: Settings, key: str) -> Iterator[Variable]:
    written = None if s.why_off(key) else dig(s.tree, *key.split("."))
    for name, value in (written or {}).items():
        entry = keys.join(key, name)
        if not re.fullmatch(r"[^=\0]+", str(name)):
            raise s.error(entry, "is not a name that a variable can have")
        if isinstance(value, dict | list) or "\0" in str(value):
            raise s.error(entry, "must be text or a number")
        if _LAUNCHERS.fullmatch(str(name)):
            raise s.error(entry, "is for the launcher to set, rank by rank; remove it")
        if value is not None:
            yield Variable(str(name), str(value), s.place(entry))


@contextmanager
def exported(variables: list[Variable]) -> Iterator[None]:
    """Sets them for this process and whatever it starts. A launcher's ranks each do so."""
    changed = [each for each in variables if os.environ.get(each.name) != each.value]
    for each in changed:
        if reader := _already_read_by(each.name):
            raise InputError(
                f"{each.place}: {reader} has read this variable already, so it would have no "
                "effect; set it in the shell, before the program starts"
            )
    before = {each.name: os.environ.get(each.name) for each in changed}
    os.environ.update({each.name: each.value for each in changed})
    try:
        yield
    finally:
        for name, value in before.items():
            if _already_read_by(name):  # It is still in effect, which a second run must see.
                continue
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _already_read_by(name: str) -> str | None:
    if _READ_AT_START.fullmatch(name):
        return "Python"
    for module, pattern in _READ_ON_IMPORT.items():
        if module in sys.modules and pattern.fullmatch(name):
            return module.partition(".")[0]
    torch = sys.modules.get("torch")
    uses_cuda = torch is not None and torch.cuda.is_initialized()
    return "CUDA" if uses_cuda and _READ_BY_CUDA.fullmatch(name) else None
