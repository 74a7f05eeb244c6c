"""A missing prerequisite skips a test, except in CI, where it fails."""

import os

import pytest


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
