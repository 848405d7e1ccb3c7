"""A Gym that Samestep starts: on loopback, reporting to nobody, and gone when Samestep is."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep._errors import InputError
from samestep._ranks.sockets import LOOPBACK

Locate = Callable[[str], Path | None]

_HERE = Path(__file__).parent
_KEY_VARIABLE = "SAMESTEP_POLICY_API_KEY"

_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on loopback on Linux too. Otherwise Ray finds its address by
    # connecting to a public DNS server, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "NEMO_GYM_OTEL_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_PRIVATE_CONFIG = {
    "default_host": LOOPBACK,
    "use_absolute_ip": False,
    "wandb_project": None,
    "mlflow_tracking_uri": None,
    "skip_venv_if_present": True,
}


class GymProcess:
    def __init__(
        self, venv: Path, config: dict[str, Any], server_url: str, model_name: str, key: str | None
    ) -> None:
        port = _free_port()
        self.url = f"http://{LOOPBACK}:{port}"
        config = {
            "uv_venv_dir": str(venv / "servers"),
            "cache_dir": str(venv / "cache"),
            **config,
            **_PRIVATE_CONFIG,
            "head_server": {"host": LOOPBACK, "port": port},
            "policy_base_url": [f"{server_url}/v1"],
            "policy_model_name": model_name,
            # By name, because the head server shows its configuration to anyone who asks.
            "policy_api_key": f"${{oc.env:{_KEY_VARIABLE}}}",
        }
        folder = Path(tempfile.mkdtemp(prefix="gym-"))  # Short: Ray keeps sockets in it.
        (folder / "config.json").write_text(json.dumps(config))
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (stop closes it)
        # -P keeps this folder's modules from hiding others of the same name.
        guard = sys.executable, "-P", _HERE / "guard.py", folder
        launch = venv / "bin/python", "-P", _HERE / "launch.py", folder / "config.json"
        self._guard = subprocess.Popen(
            [*guard, *launch],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=_environment(key),
            start_new_session=True,  # The terminal's Ctrl-C is for Samestep, which decides.
        )

    def has_ended(self) -> bool:
        return self._guard.poll() is not None

    def log_tail(self, lines: int = 30) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 8000, 0))
        return "\n".join(self._log.read().decode(errors="replace").splitlines()[-lines:])

    def stop(self) -> None:
        self._guard.communicate(b"stop")  # A fork of this process may hold the pipe open.
        self._log.close()


def find_venv(name: str | None, locate: Locate) -> Path:
    """The named environment, or that of `make gym`, here or in Samestep's own checkout."""
    places = [locate(name)] if name else [locate("build/gym"), _HERE.parents[2] / "build/gym"]
    for place in places:
        if place and os.access(place / "bin/python", os.X_OK):
            return place.absolute()
    raise InputError(
        f"NeMo Gym is not set up in {name or 'build/gym'}. Run `make gym` in Samestep's source "
        "folder, or set env.nemo_gym.venv to its build/gym, or env.nemo_gym.url to a running Gym."
    )


def _environment(key: str | None) -> dict[str, str]:
    # These would give another Python our packages, or give Gym another configuration than ours.
    foreign = ("PYTHONPATH", "PYTHONHOME", "NEMO_GYM_CONFIG_DICT")
    inherited = {name: value for name, value in os.environ.items() if name not in foreign}
    return {**inherited, **_PRIVATE_ENVIRONMENT, _KEY_VARIABLE: key or "unused"}


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])
