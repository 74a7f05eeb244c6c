"""Passwords and keys, from files or the environment.

An error names the config key and never its value, which may be a secret pasted in by mistake.
"""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.contract import Settings

_MAX_BYTES = 2**24


def read_file(key: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except PermissionError as error:
        remedy = "make the user that runs streamdet its owner, and keep it private"
        raise StreamdetError(f"cannot read `{key}`: {error.strerror}; {remedy}") from None
    except OSError as error:
        raise StreamdetError(f"cannot read `{key}`: {error.strerror}") from None
    if not 0 < len(content) <= _MAX_BYTES:
        raise StreamdetError(f"`{key}` names a file that is {'too large' if content else 'empty'}")
    return content


def read_secret(settings: Any, name: str) -> bytes | None:
    """Read the secret that the setting NAME_file or NAME_env refers to.

    Parameters
    ----------
    settings : TransportSettings
        It must have the fields NAME_file and NAME_env, of which at most one is set.
    name : str
        The prefix NAME, such as "password".

    Returns
    -------
    bytes or None
        The secret, without a file's final line ending. None if neither field is set.
    """
    path, variable = getattr(settings, f"{name}_file"), getattr(settings, f"{name}_env")
    if path is not None and variable is not None:
        raise StreamdetError(f"give `{name}_file` or `{name}_env`, not both")
    if path is not None:
        return read_file(f"{name}_file", path).removesuffix(b"\n").removesuffix(b"\r")
    if variable is None:
        return None
    if not (value := os.environ.get(variable)):
        raise StreamdetError(f"`{name}_env` names a variable that is empty or not set")
    return os.fsencode(value)


class UrlSettings(Settings):
    """The keys of a sink whose URL may hold a token."""

    url: str | None = None
    url_env: str | None = None
    url_file: Path | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(value is not None for value in (self.url, self.url_env, self.url_file)) != 1:
            raise StreamdetError("give one of `url`, `url_env` and `url_file`")

    def read_url(self) -> tuple[str, str | None]:
        """The URL and, unless it is in the config, its location for logs."""
        if (secret := read_secret(self, "url")) is None:
            return self.url or "", None
        return secret.decode(errors="replace"), f"the URL in {self.url_file or self.url_env}"
