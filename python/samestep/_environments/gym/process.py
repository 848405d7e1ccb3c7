"""A Gym that Samestep starts. It listens on loopback, sends no telemetry, and ends with the run."""

import json
import os
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from samestep._core.paths import Locate
from samestep._errors import InputError
from samestep._processes import Child, read_tail
from samestep._ranks.sockets import LOOPBACK

_HERE = Path(__file__).parent
_KEY_VARIABLE = "SAMESTEP_POLICY_API_KEY"
_GRACE_S = 3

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
            # Only the variable's name, as the head server shows its configuration to anyone.
            "policy_api_key": f"${{oc.env:{_KEY_VARIABLE}}}",
        }
        folder = Path(tempfile.mkdtemp(prefix="gym-"))  # Ray's sockets need a short path.
        (folder / "config.json").write_text(json.dumps(config))
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (stop closes it)
        # -P keeps this folder's modules from hiding others of the same name.
        command = [str(venv / "bin/python"), "-P", f"{_HERE}/launch.py", f"{folder}/config.json"]
        self._child = Child(
            "os:execv",
            command[0],
            command,
            env=_environment(key),
            log=self._log,
            grace_s=_GRACE_S,
            folder=str(folder),
        )
        threading.Thread(target=self._stop_servers_with_launcher, daemon=True).start()

    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def log_tail(self) -> str:
        return read_tail(self._log, lines=30)

    def stop(self) -> None:
        self._child.stop()
        self._log.close()

    def _stop_servers_with_launcher(self) -> None:
        while not self.has_ended():
            time.sleep(0.2)
        self._child.stop()


def find_venv(name: str | None, locate: Locate) -> Path:
    """The named environment, or that of `make gym`, here or in Samestep's own checkout."""
    places = [locate(name)] if name else [locate("build/gym"), _HERE.parents[3] / "build/gym"]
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
