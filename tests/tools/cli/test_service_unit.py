"""The systemd unit in configs/."""

import os
import pwd
import stat
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from streamdet_tools.cli import main

UNIT = Path(__file__).parents[3] / "configs" / "streamdet.service"


def get_values(key):
    pairs = (line.partition("=") for line in UNIT.read_text().splitlines())
    return [value for name, _, value in pairs if name == key]


def test_the_default_state_directory_is_writable():
    (directory,) = get_values("StateDirectory")
    assert f"XDG_STATE_HOME=/var/lib/{directory}" in get_values("Environment")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
@pytest.mark.parametrize("key", ["ExecStartPre", "ExecReload"])
def test_the_service_user_gets_keygens_key_and_it_stays_private(tmp_path, key):
    CliRunner().invoke(main, ["keygen", str(tmp_path / "engine")])
    (tmp_path / "secrets").touch(0o600)
    (tmp_path / "link.key").symlink_to("secrets")
    (user,), command = get_values("User"), get_values(key)[0]
    assert command.startswith("+")  # systemd runs it as root.
    replacements = {"/etc/streamdet/": str(tmp_path), user: "nobody"}
    arguments = [replacements.get(word, word) for word in command[1:].split()]
    subprocess.run(arguments, check=True, env={"PATH": "/usr/bin"})
    status = (tmp_path / "engine.key").stat()
    assert (status.st_uid, stat.S_IMODE(status.st_mode)) == (pwd.getpwnam("nobody").pw_uid, 0o600)
    assert (tmp_path / "secrets").stat().st_uid == 0
