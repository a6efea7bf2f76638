"""The shared secret, and which addresses it permits."""

import ipaddress
import os
import secrets
import tempfile
from pathlib import Path

from kvferry.errors import ConfigError
from kvferry.protocol.tickets import Signer

VARIABLE = "KVFERRY_SECRET"


class Secret:
    """The key that peers share, with its ticket signer."""

    def __init__(self, key: bytes, loopback_only: bool) -> None:
        self.key = key
        self.signer = Signer(key)
        self.loopback_only = loopback_only  # true for the key file, which is only a default

    def permits(self, host: str) -> bool:
        return not self.loopback_only or is_loopback(host)


def load_secret(given: str | bytes | None = None) -> Secret:
    """The secret given, else KVFERRY_SECRET, else the user's key file."""
    if given is None and (given := os.environ.get(VARIABLE) or None) is None:
        return Secret(_read_key_file(), loopback_only=True)
    if not isinstance(given, str | bytes) or not given:
        raise ConfigError("the secret must be a string or bytes, and not empty")
    try:
        return Secret(os.fsencode(given), loopback_only=False)
    except UnicodeError:
        raise ConfigError("the secret is not valid text") from None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kvferry" / "key"


def _read_key_file() -> bytes:
    try:
        path = key_file()
        if not path.exists():
            _create(path)
        status, key = path.stat(), path.read_bytes().strip()
    except (OSError, RuntimeError) as error:  # A container's user may have no home.
        raise ConfigError(f"cannot use the key file ({error}); set {VARIABLE} instead") from error
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise ConfigError(f"{path} must belong to you and be closed to others (chmod 600)")
    if not key:
        raise ConfigError(f"{path} is empty; delete it to have a new key made")
    return key


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(32))
        draft.flush()
        try:
            os.link(draft.name, path)  # engines start together: the first whole key wins
        except FileExistsError:
            return
