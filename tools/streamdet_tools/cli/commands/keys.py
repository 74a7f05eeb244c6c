"""The command that generates keys."""

import os
from pathlib import Path

import click


@click.command()
@click.argument("name", type=click.Path(path_type=Path))
def keygen(name: Path) -> None:
    """Generate a ZeroMQ CURVE key pair: NAME.key, which is secret, and NAME.pub."""
    import zmq

    from streamdet.errors import StreamdetError

    secret_path, public_path = Path(f"{name}.key"), Path(f"{name}.pub")
    for path in secret_path, public_path:
        if os.path.lexists(path):
            raise StreamdetError(f"{path} exists, and a key is never overwritten")
    public_key, secret_key = zmq.curve_keypair()
    label = b" ".join(os.fsencode(name.name).split())
    _create_file(secret_path, secret_key + b"\n", 0o600)
    _create_file(public_path, b"%s %s\n" % (public_key, label), 0o644)
    click.echo(f"wrote {secret_path} and {public_path}", err=True)


def _create_file(path: Path, content: bytes, mode: int) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


COMMANDS = [keygen]
