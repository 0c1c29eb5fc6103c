"""Where the parties' keys, noise and accounts come from.

That is `seed` for a benchmark, and the operating system and a folder for real data.
"""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from floa_app.parties.accounts import Account, AccountFile, SeededAccount
from floa_app.support.errors import InputError, blame
from floa_app.training.state import StateStore
from strategies.private import keys, ledger
from strategies.private.keystream import SEED_SIZE, repeatable_seed

ACCOUNT = "privacy-account.json"


class Secrecy(Protocol):
    @property
    def run(self) -> str:
        """A real run's id. A simulation has none."""

    @property
    def ledger(self) -> Path | None: ...
    def secret_key(self) -> X25519PrivateKey: ...
    def public_key(self) -> X25519PublicKey: ...
    def draw(self, *purpose: int | str) -> bytes: ...
    def noise_seed(self, round_: int, device: int) -> bytes: ...
    def account(self, store: StateStore, device: int, round_: int) -> Account: ...


@dataclass(frozen=True)
class Simulated:
    """One process plays every party, so nothing is secret."""

    seed: int
    run = ""
    ledger = None

    def secret_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self.draw("auditor's key"))

    def public_key(self) -> X25519PublicKey:
        return self.secret_key().public_key()

    def draw(self, *purpose: int | str) -> bytes:
        return repeatable_seed(self.seed, *purpose)

    def noise_seed(self, round_: int, device: int) -> bytes:
        return self.draw("noise", round_, device)

    def account(self, store: StateStore, device: int, round_: int) -> Account:
        return SeededAccount(store, device, round_)


@dataclass(frozen=True)
class SimulatedOnOwnData(Simulated):
    """A simulation whose results may be published: its noise is secret, and is kept nowhere."""

    accounts: Path | None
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


@dataclass(frozen=True)
class Real:
    folder: Path
    run: str

    @property
    def ledger(self) -> Path:
        return self.folder / ledger.FILE

    def secret_key(self) -> X25519PrivateKey:
        with blame(f"a private auditor needs {keys.SECRET_KEY}, from `floa deploy request`"):
            return keys.read_secret_key(self.folder / keys.SECRET_KEY)

    def public_key(self) -> X25519PublicKey:
        with blame(f"a private device needs {keys.PUBLIC_KEY}, from the auditor itself"):
            return keys.read_public_key(self.folder / keys.PUBLIC_KEY)

    def draw(self, *purpose: int | str) -> bytes:
        return secrets.token_bytes(SEED_SIZE)

    def noise_seed(self, round_: int, device: int) -> bytes:
        return self.draw()

    def account(self, store: StateStore, device: int, round_: int) -> Account:
        return AccountFile(self.folder / ACCOUNT)
