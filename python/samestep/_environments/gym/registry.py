"""The servers that a Gym's head server lists, and which agent a row is for."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx
import yaml

from samestep._errors import InputError

_KINDS = ("responses_api_agents", "responses_api_models", "resources_servers")
_UNKNOWABLE = ("${", "****")  # Values that Gym has yet to evaluate, or that it hides.


class NotAnswering(Exception):
    """Some server of a Gym is not up, or not yet."""


class ServerRegistry:
    def __init__(self, client: httpx.Client, head_url: str) -> None:
        """Raises NotAnswering unless the head and every server that it lists answer."""
        reply = _get(client, "head server", f"{head_url}/global_config_dict_yaml")
        try:
            self._config = yaml.safe_load(reply.raise_for_status().json())
            urls = {name: _url(at) for kind in _KINDS for name, at in self._of_kind(kind).items()}
        except (httpx.HTTPError, yaml.YAMLError, ValueError, AttributeError, KeyError) as error:
            raise InputError(
                f"{head_url} answers, but not as NeMo Gym's head server. Check env.nemo_gym.url."
            ) from error
        for name, url in urls.items():
            _get(client, f"server {name}", url)
        self.agents = self._of_kind("responses_api_agents")

    def check_policy(self, server_url: str) -> None:
        """Checks that Gym samples from this server, and returns the token ids that it sampled."""
        if not self.agents:
            raise InputError("NeMo Gym has no agent. Add one's file to env.nemo_gym.config_paths.")
        models = self._of_kind("responses_api_models").values()
        if not any(model.get("return_token_id_information") for model in models):
            raise InputError(
                "No model server of NeMo Gym returns token ids. Its config_paths must have "
                "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml."
            )
        # Hosts have many names, so only the port is compared.
        stated = str(self._config.get("policy_base_url") or "")
        if stated and "${" not in stated and f":{urlsplit(server_url).port}/" not in stated:
            raise InputError(
                f"NeMo Gym asks {stated} for the policy, but Samestep serves at {server_url}/v1. "
                "Make its policy_base_url and policy.generation.http_server.port agree."
            )

    def check_settings(self, wanted: dict[str, Any]) -> None:
        """A running Gym cannot take a recipe's settings for its servers, so it must have them."""
        servers = {
            name: entry
            for name, entry in wanted.items()
            if isinstance(entry, dict) and not entry.keys().isdisjoint(_KINDS)
        }
        if key := next(_differences("env.nemo_gym", servers, self._config), None):
            raise InputError(
                f"{key} is not what the Gym at env.nemo_gym.url was started with. "
                "Start that Gym with this setting, or remove it from the recipe."
            )

    def run_url(self, row: Mapping[str, Any]) -> str:
        return f"{_url(self.agents[self.agent_for(row)])}/run"

    def agent_for(self, row: Mapping[str, Any]) -> str:
        reference, source = row.get("agent_ref"), row.get("task_source")
        if reference is not None:
            name = reference.get("name") if isinstance(reference, dict) else None
            matches = [agent for agent in self.agents if agent == name]
            problem = f"has agent_ref {reference!r}, which names no agent"
        elif source is not None:  # Newer Gyms prepare rows with this instead.
            matches = [
                name
                for name, agent in self.agents.items()
                if source in (name, (agent.get("resources_server") or {}).get("name"))
            ]
            problem = f"has task_source {source!r}, which belongs to {len(matches)} agents"
        else:
            matches = list(self.agents)
            problem = "has no agent_ref, and there is more than one agent"
        if len(matches) != 1:
            raise InputError(
                f"A NeMo Gym row {problem}. Give it "
                '"agent_ref": {"type": "responses_api_agents", "name": ...} '
                f"with one of: {', '.join(self.agents)}."
            )
        return matches[0]

    def _of_kind(self, kind: str) -> dict[str, dict[str, Any]]:
        """Gym nests each as {name: {kind: {implementation: settings}}}."""
        return {
            name: settings
            for name, entry in self._config.items()
            if isinstance(entry, dict) and isinstance(entry.get(kind), dict)
            for settings in entry[kind].values()
            if isinstance(settings, dict) and "entrypoint" in settings
        }


def _differences(key: str, wanted: Any, found: Any) -> Iterator[str]:
    if isinstance(wanted, dict) and isinstance(found, dict):
        for name, value in wanted.items():
            yield from _differences(f"{key}.{name}", value, found.get(name))
    elif wanted != found and not any(mark in f"{wanted}{found}" for mark in _UNKNOWABLE):
        yield key


def _url(settings: dict[str, Any]) -> str:
    return f"http://{settings['host']}:{settings['port']}"


def _get(client: httpx.Client, what: str, url: str) -> httpx.Response:
    try:
        return client.get(url)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise InputError(f"The address of NeMo Gym's {what} is not valid: {error}") from error
    except httpx.HTTPError as error:
        raise NotAnswering(f"its {what} does not answer at {url}") from error
