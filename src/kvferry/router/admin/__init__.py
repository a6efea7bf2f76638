"""The routes through which an operator gives orders. They need the secret."""

from kvferry.router.admin.adapters import ADAPTERS_PATH, control_adapters
from kvferry.router.admin.engines import LISTED, PATH, EngineChange, control

__all__ = ["ADAPTERS_PATH", "LISTED", "PATH", "EngineChange", "control", "control_adapters"]
