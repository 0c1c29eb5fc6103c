"""Where the parties' keys, noise and accounts come from.

That is `seed` for a benchmark, and the operating system and a folder for real data.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from floa_app.parties.accounts import Account, AccountFile, SeededAccount
from floa_app.support.errors import InputError, blame
from floa_app.training.state import StateStore
from strategies.private import keys
from strategies.private.keys import SEED_SIZE
from strategies.private.keystream import repeatable_seed

ACCOUNT = "privacy-account.json"


class Secrecy(keys.Keyring, Protocol):
    """A party's keys, and a device's noise and account."""

    @property
    def is_real(self) -> bool:
        """Whether this is a real party, and no simulation."""

    def noise_seed(self, round_: int, device: int) -> bytes:
        """Of a device's samples and noise in a round."""

    def account(self, store: StateStore, device: int, round_: int) -> Account:
        """Where the device books what it spends."""


@dataclass(frozen=True)
class Simulated:
    """One process plays every party, so nothing is secret."""

    seed: int = 0
    is_real = False
    run = ""
    ledger = None

    def secret_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self.draw("auditor's key"))

    def public_key(self) -> X25519PublicKey:
        return self.secret_key().public_key()

    def signing_key(self, device: int) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.draw("device's key", device))

    def roster(self, devices: Sequence[int]) -> set[bytes]:
        return {self.signing_key(own).public_key().public_bytes_raw() for own in devices}

    def draw(self, *purpose: int | str) -> bytes:
        return repeatable_seed(self.seed, *purpose)

    def noise_seed(self, round_: int, device: int) -> bytes:
        return self.draw("noise", round_, device)

    def account(self, store: StateStore, device: int, round_: int) -> Account:
        return SeededAccount(store, device, round_)


@dataclass(frozen=True)
class SimulatedOnOwnData(Simulated):
    """A simulation whose results may be published: its noise is secret, and is kept nowhere."""

    accounts: Path | None = None
    """The run's folder of accounts. Whatever trains outside a run has none."""

    def noise_seed(self, round_: int, device: int) -> bytes:
        return secrets.token_bytes(SEED_SIZE)

    def account(self, store: StateStore, device: int, round_: int) -> Account:
        if self.accounts is None:
            raise InputError(
                "this would spend privacy-epsilon on your own data, and only a run keeps an "
                "account of that; leave privacy-epsilon out, or use a data set of `floa list`"
            )
        return AccountFile(self.accounts / f"device-{device}.json")


class Real(keys.KeyFolder):
    """A deployed party, whose keys and account are in its folder."""

    is_real = True

    def secret_key(self) -> X25519PrivateKey:
        with blame(f"a private auditor needs {keys.SECRET_KEY}, from `floa deploy request`"):
            return super().secret_key()

    def public_key(self) -> X25519PublicKey:
        with blame(f"a private device needs {keys.PUBLIC_KEY}, from the auditor itself"):
            return super().public_key()

    def signing_key(self, device: int) -> Ed25519PrivateKey:
        with blame(f"a private device needs {keys.SIGNING_KEY}, from `floa deploy request`"):
            return super().signing_key(device)

    def noise_seed(self, round_: int, device: int) -> bytes:
        return self.draw()

    def account(self, store: StateStore, device: int, round_: int) -> Account:
        return AccountFile(self.folder / ACCOUNT)
