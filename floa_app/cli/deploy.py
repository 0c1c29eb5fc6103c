"""The `floa deploy` commands."""

import os
import re
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from floa_app.cli.reporting import SettingsArguments, reporting
from floa_app.support.errors import InputError

if TYPE_CHECKING:
    from floa_app.deploy.logs import Log
    from floa_app.deploy.party import Party

app = typer.Typer(
    help="Set up and run a federation of real nodes.", no_args_is_help=True, rich_markup_mode=None
)

Federation = Annotated[Path, typer.Argument(help="The folder that holds the parties' folders.")]
Server = Annotated[Path, typer.Argument(help="The server's folder.")]
Approver = Annotated[Path, typer.Argument(help="The server's folder, or a private auditor's.")]
Holder = Annotated[Path, typer.Argument(help="The server's folder, or a site's.")]
Rows = Annotated[
    int | None, typer.Option(min=1, help="How many examples it trains on, for its weight.")
]


@app.callback()
def _for_the_owner_alone(context: typer.Context) -> None:
    # A party's files hold its keys, its data and what it has learnt. Its processes inherit this.
    context.call_on_close(partial(os.umask, os.umask(0o077)))


@app.command()
def init(
    folder: Federation,
    arguments: SettingsArguments = None,
    address: Annotated[
        str, typer.Option(help="HOST:PORT at which nodes reach the server.")
    ] = "127.0.0.1:8443",
    split_data: Annotated[
        bool, typer.Option(help="Give each party its simulated share of the data.")
    ] = False,
    server_only: Annotated[
        bool,
        typer.Option(
            "--server-only",
            help="Sites make their own keys, and join by `request`. "
            "The default, unless the address is loopback.",
        ),
    ] = False,
    all_keys: Annotated[
        bool,
        typer.Option(
            "--all-keys",
            help="Write every party's folder, with its private keys. The default on loopback.",
        ),
    ] = False,
) -> None:
    """Write the server's folder, and on loopback every party's. `label=NAME` is enough."""
    with reporting():
        from floa_app.deploy.creation import create, server_config
        from floa_app.deploy.templates import is_loopback
        from floa_app.runs.display import LogDisplay
        from floa_app.settings.reading import read_arguments
        from floa_app.simulation.detectors import with_detector

        completed = partial(with_detector, display=LogDisplay(typer.echo))
        if server_only and all_keys:
            raise InputError("give --server-only or --all-keys, but not both")
        is_local = is_loopback(server_config(address).endpoint[0])
        with_nodes = all_keys or (is_local and not server_only)
        settings = read_arguments(arguments or [], deployed=True)
        for warning in create(folder, settings, address, split_data, completed, with_nodes):
            typer.echo(f"Warning: {warning}")
        if settings.defence.private and "private" not in settings.given:
            typer.echo("This federation is private: neither server nor auditor sees an update.")
        if not with_nodes:
            typer.echo(f"Wrote the server's folder in {folder.absolute()}")
            typer.echo("Now each site runs `floa deploy request`, and you `floa deploy approve`.")
            if not server_only:
                typer.echo("To make every party's folder and private keys here, add --all-keys.")
            return
        typer.echo(f"Wrote the parties' folders in {folder.absolute()}")
        if not split_data:
            typer.echo("Now set `data` in each node's party.toml, and run `floa deploy check`.")
            if settings.defence.weighting == "rows":
                typer.echo("The devices weigh the same until `floa deploy rows` gives their sizes.")


@app.command()
def add(
    server: Server,
    name: str,
    data: Annotated[str, typer.Option(help="The path of its data.")] = "",
    rows: Rows = None,
) -> None:
    """Write a new device's folder beside the server's. A running server admits it at once."""
    with reporting():
        from floa_app.deploy import membership

        with membership.editing(own := _party(server)) as roster:
            party = membership.add(
                own, roster, name, "device", own.folder.parent, data, rows=rows or 0
            )
        typer.echo(f"Wrote {party.folder}")
        if own.settings.defence.private and not membership.auditor_in(own.folder.parent, roster):
            typer.echo(f"The auditor's owner must copy its signing.pub to devices/{name}.pub.")
        _say_rows(server, name)


@app.command()
def request(
    folder: Annotated[Path, typer.Argument(help="A new one, or a party's to renew its keys.")],
    name: Annotated[str, typer.Option(help="By default the folder's.")] = "",
    auditor: Annotated[bool, typer.Option(help="Ask to join as an auditor.")] = False,
    rows: Rows = None,
) -> None:
    """At a site: make its keys, and a request with their public halves."""
    with reporting():
        from floa_app.deploy import joining

        path, made = joining.request(
            folder, name or folder.resolve().name, _role(auditor), rows or 0
        )
        if made.role == "device" and not made.rows and not (folder / "party.toml").exists():
            typer.echo("To be weighed by your number of rows, run this again with --rows COUNT.")
        typer.echo(f"Send {path} to the operator. It holds no secret.")
        whom = "them, and a private auditor's owner," if made.role == "device" else "them"
        typer.echo(f"Tell {whom} its fingerprint another way: {made.fingerprint}")


@app.command()
def approve(
    server: Approver,
    request: Path,
    auditor: Annotated[bool, typer.Option(help="It is to be an auditor.")] = False,
    replace: Annotated[str, typer.Option(help="The party whose keys and place it takes.")] = "",
    fingerprint: Annotated[str, typer.Option(help="As the site told it to you.")] = "",
    output: Annotated[Path | None, typer.Option(help="By default NAME-approved.")] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, help="The number of rows that you approve for it.")
    ] = None,
) -> None:
    """At the server: admit a site, and write a folder without any secret to send back.

    At a private auditor: let the site's updates count. Nothing goes back from there.
    """
    with reporting():
        from floa_app.deploy import auditors_roster, joining

        asked = joining.read_request(request)
        told, own = (re.sub(r"\W", "", text.lower()) for text in (fingerprint, asked.fingerprint))
        if fingerprint and told != own:
            raise InputError(f"the request has another fingerprint, {asked.fingerprint}")
        if _party(server).config.role == "auditor":
            if asked.role != "device":
                raise InputError(f"{asked.name} is no device, and an auditor approves only those")
            if not fingerprint:  # the request came through the operator, who could have made it
                raise InputError(f"add --fingerprint, as {asked.name} itself told it to you")
            auditors_roster.approve(_party(server), asked.name, asked.signing_key, replace)
            return typer.echo(f"Approved {asked.name}, with the fingerprint {asked.fingerprint}.")
        output = output or Path(f"{asked.name}-approved")
        joining.approve(_party(server), asked, output, _role(auditor), replace, rows or 0)
        typer.echo(f"Approved {asked.name}, with the fingerprint {asked.fingerprint}.")
        _say_rows(server, asked.name)
        typer.echo(f"Send it the folder {output}.")
        if asked.role == "device" and _party(server).settings.defence.private:
            typer.echo(f"Pass {request} on to the auditor's owner, who approves it likewise.")
        return None


@app.command()
def accept(
    folder: Annotated[Path, typer.Argument(help="The one with the request.")],
    approved: Annotated[Path, typer.Argument(help="What the operator sent back.")],
) -> None:
    """At a site: take up an approval, and put the new keys to use."""
    with reporting():
        from floa_app.deploy import joining

        joining.accept(folder, approved)
        typer.echo("Read settings.toml and any code/, and see that party.toml names your data.")
        typer.echo(f"Then run `floa deploy check {folder}`.")


@app.command()
def renew(
    server: Server,
    switch: Annotated[bool, typer.Option(help="The nodes have the new ca.crt.")] = False,
) -> None:
    """Renew the server's certificate. Send every node the new ca.crt, and then add --switch."""
    with reporting():
        from floa_app.deploy import certificates

        if switch:
            certificates.switch_to_next(_party(server))
            typer.echo("Switched. Start the server again to use the new certificate.")
        else:
            certificates.prepare_next(_party(server))
            typer.echo(f"Put {server / 'ca.crt'} in each node's folder, and then add --switch.")


def _party(folder: Path) -> "Party":
    from floa_app.deploy.party import Party

    return Party(folder.absolute())


def _role(auditor: bool) -> str:
    return "auditor" if auditor else "device"


def _say_rows(server: Path, name: str) -> None:
    from floa_app.deploy.membership import describe_rows

    if sentence := describe_rows(_party(server), name):
        typer.echo(sentence)


@app.command("rows")
def set_rows(server: Server, name: str, count: Annotated[int, typer.Argument(min=1)]) -> None:
    """Approve a device's number of rows, which its weight follows. A running server takes it up."""
    with reporting():
        from floa_app.deploy import membership

        membership.set_rows(_party(server), name, count)
        _say_rows(server, name)


@app.command()
def revoke(server: Approver, name: str) -> None:
    """Shut a device out, from the present round on."""
    with reporting():
        from floa_app.deploy import auditors_roster, membership

        party = _party(server)
        (auditors_roster if party.config.role == "auditor" else membership).revoke(party, name)
        typer.echo(f"Revoked {name}")


@app.command()
def reinstate(server: Server, name: str) -> None:
    """Give a mended site a fresh start: the audit forgets its past, and the log records that."""
    with reporting():
        from floa_app.deploy import membership

        membership.reinstate(_party(server), name)
        typer.echo(f"Reinstated {name}, from the next round on.")


@app.command()
def models(folder: Holder) -> None:
    """List the versions of the model, each compared with the one before at the sites."""
    with reporting():
        from floa_app.deploy.models import listing

        typer.echo("\n".join(listing(_party(folder))))


@app.command()
def use(folder: Holder, version: Annotated[int, typer.Argument(min=1)]) -> None:
    """Go back, or forth, to a version of the model."""
    with reporting():
        from floa_app.deploy import models as versions

        typer.echo(versions.use(_party(folder), version))


@app.command()
def retrain(
    server: Server,
    rounds: Annotated[int | None, typer.Option(min=1, help="By default as many as before.")] = None,
) -> None:
    """Train on from the current model with the sites' present data, and deliver a new version."""
    with reporting():
        from floa_app.deploy import retraining, starting

        with starting.started(_party(server)) as say:
            say(retraining.prepare(_party(server), rounds))
            _run(_party(server), 0, say)


@app.command()
def check(
    folder: Path, online: Annotated[bool, typer.Option(help="Also connect to the server.")] = False
) -> None:
    """Explain what is wrong with one party's folder, or with all the parties in a folder."""
    with reporting():
        typer.echo(f"No problem found in {len(_checked(folder, online))} folders.")


@app.command("try")
def try_(folder: Federation, rounds: Annotated[int, typer.Option(min=1)] = 2) -> None:
    """Run a copy of the whole federation on loopback for a few rounds."""
    with reporting():
        from floa_app.deploy.trial import try_federation

        parties = _checked(folder)
        target = Path(tempfile.mkdtemp(prefix="trial-", dir=folder.absolute()))
        try_federation(parties, target, rounds, typer.echo)


@app.command()
def start(
    folder: Path,
    resume_from: Annotated[
        int, typer.Option(min=0, help="Go back to this round's checkpoint.")
    ] = 0,
) -> None:
    """Run the party whose folder this is. A server goes on from its last committed round."""
    with reporting():
        from floa_app.deploy import starting

        with starting.started(party := _party(folder)) as say:
            _run(party, resume_from, say)


def _run(party: "Party", resume_from: int, say: "Log") -> None:
    from floa_app.deploy import starting

    with ExitStack() as stack:
        if party.config.metrics_port:
            from floa_app.status.metrics import serving_metrics

            stack.enter_context(serving_metrics(party))
        if party.config.role == "server":
            starting.start_server(party, resume_from, say)
        else:
            starting.start_node(party, say)


def _checked(folder: Path, online: bool = False) -> "list[Party]":
    from floa_app.deploy.checking import parties_in, problems

    parties = parties_in(folder)
    if found := list(problems(parties, online)):
        raise InputError("\n  ".join(["the set-up has problems:", *found]))
    return parties
