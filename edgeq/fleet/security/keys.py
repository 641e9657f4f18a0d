"""Private signing keys: Ed25519, one PEM file each, named by role and key id.

A ring can hold several keys for a role, and the root metadata says which one counts. So a rotation
writes the new key first, and an interruption at any point leaves a key that works.
"""

import os
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from securesystemslib.signer import CryptoSigner
from tuf.api.metadata import Root

from edgeq.errors import UsageError
from edgeq.files import write_atomically

Role = Literal["root", "release", "online"]
TUF_ROLES: dict[Role, tuple[str, ...]] = {
    "root": ("root",),
    "release": ("targets",),
    "online": ("snapshot", "timestamp"),
}


class KeyRing:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of_operator(cls, fleet: str, folder: Path | None = None) -> "KeyRing":
        """The root and release keys, which the server never needs."""
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return cls((folder or config / "edgeq") / fleet)

    def create(self, role: Role) -> CryptoSigner:
        signer = CryptoSigner.generate_ed25519()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self._path(role, signer.public_key.keyid), signer.private_bytes)
        return signer

    def signer(self, role: Role, root: Root) -> CryptoSigner:
        key_id = key_of(role, root)
        path = self._path(role, key_id)
        try:
            signer = CryptoSigner(load_pem_private_key(path.read_bytes(), None))
            if signer.public_key.keyid != key_id:
                raise ValueError("another key")
            return signer
        except FileNotFoundError:
            raise UsageError(
                f"the {role} key is not at {path}. Put it there, or name its folder with --keys."
            ) from None
        except (ValueError, TypeError):
            raise UsageError(f"{path} is not that key, as unencrypted PEM. Restore it.") from None

    def discard(self, role: Role, root: Root) -> None:
        """Delete the key that `root`, now replaced, named for the role."""
        self._path(role, key_of(role, root)).unlink(missing_ok=True)

    def _path(self, role: Role, key_id: str) -> Path:
        return self.folder / f"{role}-{key_id[:12]}.pem"


def key_of(role: Role, root: Root) -> str:
    return root.roles[TUF_ROLES[role][0]].keyids[0]
