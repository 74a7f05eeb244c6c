"""Runs the commands of a page in docs/guides/, in a directory with a copy of configs/.

    output = Guide("esphome", tmp_path, {"1883": broker.port}).run()

| fence | what is done |
| --- | --- |
| `sh` | each command is run in turn, and must succeed. A closing backslash continues a line |
| `LANGUAGE NAME` | the block is saved as the file NAME |
| any other, such as `console` | nothing |

A command that ends in `&` receives SIGTERM when the guide ends. After `run` or `monitor`,
the next command waits for `streamdet ready`. Commands share no shell variables, and cannot `cd`.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

from click.testing import CliRunner

from streamdet_tools.cli import main
from support.processes import wait_until

ROOT = Path(__file__).parents[2]
_FENCE = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Guide:
    def __init__(self, name, directory, replacements=None):
        """`replacements` maps text in the page and the configs, such as a port, to new values."""
        self.directory, self.replacements = directory, replacements or {}
        self.text = self._substitute((ROOT / "docs" / "guides" / f"{name}.md").read_text())
        self.log = ""
        """The standard error of the background commands."""
        (directory / "configs").mkdir(exist_ok=True)
        for path in filter(Path.is_file, (ROOT / "configs").iterdir()):
            (directory / "configs" / path.name).write_text(self._substitute(path.read_text()))

    def run(self, before_stopping=lambda: None):
        """Run the commands. Return their standard output, with background commands last."""
        output, jobs = "", []
        with chdir(self.directory), ExitStack() as stack:
            for command in self._iter_commands():
                if command.endswith("&"):
                    jobs.append(
                        self._start_job(command[:-1], self.directory / f"job{len(jobs)}", stack)
                    )
                else:
                    output += self._run_command(command)
            before_stopping()
            for process, out_path, log in reversed(jobs):
                process.terminate()
                status = process.wait(60)
                output, self.log = output + out_path.read_text(), self.log + log.read_text()
                assert status in (0, -15) and "Traceback" not in self.log, self.log
        return output

    def _substitute(self, text):
        for old, new in self.replacements.items():
            text = text.replace(old, str(new))
        return text

    def _iter_commands(self):
        for language, name, body in _FENCE.findall(self.text):
            if name:
                (self.directory / name).write_text(body)
            elif language == "sh":
                for line in body.replace("\\\n", " ").splitlines():
                    if command := re.sub(r"(^|\s+)# .*", "", line).strip():
                        yield command

    def _run_command(self, command):
        if command.startswith("streamdet ") and not set(command) & set("|<>$*;&"):
            result = CliRunner().invoke(main, shlex.split(command)[1:])  # saves starting Python
            assert result.exit_code == 0, f"{command}\n{result.output}{result.exception!r}"
            return result.stdout
        result = subprocess.run(
            **_make_shell_args(command), capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, f"{command}\n{result.stderr}"
        return result.stdout

    def _start_job(self, command, stem, stack):
        out_path, log = stem.with_suffix(".out"), stem.with_suffix(".log")
        with out_path.open("w") as stdout, log.open("w") as stderr:
            process = subprocess.Popen(
                **_make_shell_args(f"exec {command}"), stdout=stdout, stderr=stderr
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        if command.startswith(("streamdet run", "streamdet monitor")):
            wait_until(lambda: "streamdet ready" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
        return process, out_path, log


def _make_shell_args(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {"args": ["bash", "-o", "pipefail", "-c", command], "env": os.environ | {"PATH": path}}
