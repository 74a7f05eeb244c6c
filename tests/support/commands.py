"""Runs the command line in the test's own process."""

from click.testing import CliRunner

from streamdet_tools.cli import main


def run_command(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)
