"""Which of a round's seals the auditor takes: those that an approved device has newly signed."""

from collections.abc import Sequence

from torch import Tensor

from strategies.private.keys import Keyring
from strategies.private.keystream import derived
from strategies.private.ledger import first_openings
from strategies.private.sealing import Occasion, Secret
from strategies.protocol.admission import LARGEST_SQUARE
from strategies.protocol.packets import RefusedError

UNKNOWN = "the auditor's owner has not approved its key"


def open_seals(
    occasion: Occasion, devices: Sequence[int], seals: Tensor, keys: Keyring, purpose: str
) -> tuple[dict[int, Secret], dict[int, str]]:
    """By row: the secrets that may be used, once for this `purpose`, and why the others may not.

    An unknown device is refused, and not only left uncounted. With the server's own devices in
    the step, two real ones with tiny weights would otherwise be enough to single out a third.
    """
    opened, refused, key, roster = {}, {}, keys.secret_key(), keys.roster(devices)
    signers = set[bytes]()
    for row, (device, sealed) in enumerate(zip(devices, seals, strict=True)):
        try:
            secret, signer = occasion.open(sealed.numpy().tobytes(), device, key)
            if signer not in roster:
                raise RefusedError(UNKNOWN)
            if signer in signers:
                raise RefusedError("its key has signed another update of this round")
            if not 0 < secret.length < LARGEST_SQUARE**0.5:
                raise RefusedError(f"it claims a length of {secret.length:.3g}")
            opened[row] = secret
            signers.add(signer)
        except RefusedError as error:
            refused[row] = str(error)
    are_new = first_openings([derived(own.seed, purpose) for own in opened.values()], keys.ledger)
    for row, is_new in zip(opened, are_new, strict=True):
        if not is_new:
            refused[row] = "its mask has been opened before"
    return {row: secret for row, secret in opened.items() if row not in refused}, refused
