"""A script for Gym's own Python, which has no Samestep. Usage: launch.py CONFIG.json"""

import json
import os
import re
import secrets
import signal
import socket
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from omegaconf import DictConfig


class Server(NamedTuple):
    name: str
    folder: Path  # Such as resources_servers/mcqa.
    entrypoint: str


def read_config(path: Path) -> Any:
    """Gym keeps the result, and starts the servers that are in it."""
    configs = import_module("nemo_gym.global_config")
    options = configs.GlobalConfigDictParserConfig(
        initial_global_config_dict=DictConfig(json.loads(path.read_text())), skip_load_from_cli=True
    )
    config = configs.get_global_config_dict(options)
    # Rows go straight to the agents, so these relays to them would only take up memory.
    for server in list_servers(config):
        if server.folder == Path("environment_servers/legacy_agent"):
            del config[server.name]
    return config


def list_servers(config: Any) -> list[Server]:
    parser = import_module("nemo_gym.global_config").GlobalConfigDictParser()
    return [
        Server(each.name, Path(each.SERVER_TYPE, kind), settings["entrypoint"])
        for each in parser.filter_for_server_instance_configs(config)
        for kind, settings in config[each.name][each.SERVER_TYPE].items()
    ]


def require_environments(config: Any) -> None:
    """Gym would build missing ones now, and later mistake a half-built one for complete."""
    for server in list_servers(config):
        python = Path(config["uv_venv_dir"], server.folder, ".venv/bin/python")
        if not python.exists():
            files = " ".join(config.get("config_paths") or [])
            sys.exit(f"{server.name} has no {python}. Run: make gym GYM_CONFIGS='{files}'")


def may_use_ray(server: Server) -> bool:
    """Read from its source, since only its own environment can import it."""
    folder = import_module("nemo_gym.cli.env")._resolve_server_dir(server.folder)
    source = (folder / server.entrypoint).read_text()
    declared = set(re.findall(r"\bray_enabled\b.*= *(\w+)", source))
    return declared != {"False"} or bool(re.search(r"\b(import|from) ray\b", source))


def start_ray(folder: Path) -> str:
    """Starts a Ray that contacts no other host, and serves only this run."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    ray = import_module("ray")
    # Stating the counts stops Ray probing, which for TPUs contacts Google's metadata service.
    names = import_module("ray._private.accelerators").get_all_accelerator_resource_names()
    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process,
    # which asks three clouds' metadata services where it is. No setting prevents that.
    with patch.object(import_module("ray._private.node").Node, "start_api_server"):
        ray.init(
            address="local",
            include_dashboard=False,
            num_gpus=0,
            resources={name: 0 for name in names if name != "GPU"},
            _temp_dir=str(folder),
        )
    return str(ray.get_runtime_context().gcs_address)


def main(path: Path) -> None:
    config = read_config(path)
    require_environments(config)
    # Given no address, a server that did call Ray would start its own, with Ray's defaults.
    dead_end = socket.socket()
    dead_end.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{dead_end.getsockname()[1]}"
    if any(map(may_use_ray, list_servers(config))):
        address = start_ray(path.parent)
    config["ray_head_node_address"] = os.environ["RAY_ADDRESS"] = address
    commands = import_module("nemo_gym.cli.env")
    with patch.object(commands, "initialize_ray"):
        commands.RunHelper().start(None)
    while True:  # Gym's own loop stops every server when one dies.
        signal.pause()


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except import_module("nemo_gym.config_types").ConfigError as error:
        sys.exit(str(error))
