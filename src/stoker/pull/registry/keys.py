"""The ed25519 key by which ollama.com knows a user."""

import base64
import hashlib
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from stoker.errors import StokerError
from stoker.files import read_text, write_atomically
from stoker.settings import Paths
from stoker.store.workspaces import locked

_FILE = "id_ed25519"
_MAX_KEY_BYTES = 64 * 1024
_EMPTY_BODY = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()


class Key:
    """Ollama's own if the user has one, so that their account still knows them."""

    def __init__(self, paths: Paths) -> None:
        path = Path.home() / ".ollama" / _FILE
        self._private = _read(path if path.exists() else _own(paths))

    @property
    def public(self) -> str:
        return (
            self._private.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
        )

    def authorization(self, url: str) -> str:
        """The header that signs a GET."""
        signature = self._private.sign(f"GET,{url},{_EMPTY_BODY}".encode())
        return f"{self.public.split()[1]}:{base64.b64encode(signature).decode()}"


def _own(paths: Paths) -> Path:
    path = paths.data / _FILE
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            key, plain = Ed25519PrivateKey.generate(), serialization.NoEncryption()
            write_atomically(path, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, plain))
    return path


def _read(path: Path) -> Ed25519PrivateKey:
    text = read_text(path, _MAX_KEY_BYTES).encode()
    is_openssh = b"BEGIN OPENSSH" in text
    load = serialization.load_ssh_private_key if is_openssh else serialization.load_pem_private_key
    try:
        key = load(text, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise StokerError(
            f"{path} is not an ed25519 key without a passphrase. Restore it, or move it away to "
            "have a new key made."
        )
    return key
