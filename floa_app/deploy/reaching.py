"""Whether a node can reach its server, and whether the server will take its signatures."""

import ssl
from contextlib import closing
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPSConnection

from floa_app.deploy.party import Party
from floa_app.support.errors import InputError

# Flower allows 5 and 305 s, and the server tells its time in whole seconds.
_MOST_AHEAD, _MOST_BEHIND = 4.0, 300.0


def require_server(party: Party) -> None:
    config = party.config
    context = ssl.create_default_context(cafile=party.folder / "ca.crt")
    try:
        with closing(HTTPSConnection(*config.endpoint, timeout=10, context=context)) as server:
            server.connect()
            before = datetime.now(UTC)
            server.request("HEAD", "/")
            told, after = server.getresponse().getheader("Date"), datetime.now(UTC)
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"the certificate at {config.address} is not trusted: {error.verify_message}; "
            "check this machine's clock, and whether the operator has sent a new ca.crt"
        ) from error
    except (OSError, HTTPException) as error:
        raise InputError(f"no trusted server answers at {config.address}: {error}") from error
    if told:
        theirs = parsedate_to_datetime(told)
        ahead = (before + (after - before) / 2 - theirs).total_seconds() - 0.5
        if not -_MOST_BEHIND < ahead < _MOST_AHEAD + (after - before).total_seconds() / 2:
            way = "ahead of" if ahead > 0 else "behind"
            raise InputError(
                f"this machine's clock is {abs(ahead):.0f} s {way} the server's, "
                "and Flower refuses a node that is 5 s ahead or 305 s behind; "
                "set both clocks by NTP"
            )
