"""An OpenAI-compatible server in front of the engine, alone or inside a training run."""

from samestep._server.server import Server, ServerSettings, serving

__all__ = ["Server", "ServerSettings", "serving"]
