"""Builds against the torch that is here, and lays out a package that needs no installing."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from gpu_check import needs, processes
from gpu_check.settings import CORES, ROOT, Settings

_LIMIT = 3600  # Seconds. Far more than it takes, even on two cores.
_MODULES = "_engine", "_gpu_check"


def compile_modules(settings: Settings, log: Path) -> str | None:
    """Says what went wrong, if anything did."""
    env = dict(os.environ)
    commands = [["cmake", "--build", str(settings.build), f"-j{CORES}", "--target", *_MODULES]]
    if settings.on_card:
        env |= {"SAMESTEP_CUDA": "1", "SAMESTEP_CUDA_ARCHS": _architecture()}
        commands.insert(0, configure_command(settings.build))
    for command in commands:
        if fault := processes.run(command, env, log, _LIMIT, echo=False):
            print(*log.read_text().splitlines()[-40:], sep="\n")
            return fault
    return None


def configure_command(folder: Path) -> list[str]:
    is_new = not (folder / "CMakeCache.txt").exists()
    return [
        *("cmake", "-S", str(ROOT), "-B", str(folder), "-DCMAKE_BUILD_TYPE=Release"),
        f"-DPython_EXECUTABLE={sys.executable}",
        *(f"-D{variable}={needs.include_folder(variable)}" for variable in needs.HEADERS),
        *(["-GNinja"] if is_new and shutil.which("ninja") else []),
    ]


def lay_out_package(settings: Settings) -> dict[str, str]:
    """Gives the environment in which `import samestep` finds it."""
    site = settings.folder / "site"
    shutil.rmtree(site, ignore_errors=True)
    stale = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "python/samestep", site / "samestep", ignore=stale)
    shutil.copy(Path(__file__).with_name("site") / "sitecustomize.py", site)
    shutil.copy(settings.build / "_built_with.py", site / "samestep")
    for module, folder in zip(_MODULES, (site / "samestep", site), strict=True):
        name = module + sysconfig.get_config_var("EXT_SUFFIX")
        shutil.copy(settings.build / name, folder)
    _write_metadata(site)

    paths = [str(site), str(ROOT / "tools"), os.environ.get("PYTHONPATH")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    env.pop("SAMESTEP_KERNELS", None)  # It would put other kernels in the place of those checked.
    return env | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}


def _architecture() -> str:
    import torch

    return "{}{}".format(*torch.cuda.get_device_capability(0))


def _write_metadata(site: Path) -> None:
    """The command line reads its version from there."""
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    folder = site / f"samestep-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: samestep\nVersion: {version}\n")
