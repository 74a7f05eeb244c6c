"""Admits new streams only while the process has memory for them. See docs/engine.md.

Free memory is measured, so it reflects everything in the process. It must also cover what existing
streams can still take: their untouched pages, and a checkpoint's copy of them.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakSet

import psutil

_MIN_GRANT_BYTES = 2**18  # allocated between measurements, or 1/32 of an account if that is more
_MAX_WORKING_BYTES = 2**29  # kept free for messages, scores and events
_RETRY_SECONDS = 1.0
# The mount, the files with the limit and the usage, and the prefix of the page cache statistics.
_CGROUP_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", "memory.current", ""

_accounts: WeakSet[MemoryAccount] = WeakSet()  # of every stream table and joiner in the process


class MemoryAccount:
    """The estimated bytes of one table's or joiner's streams."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self._granted_bytes, self._retry_time = _MIN_GRANT_BYTES, 0.0
        _accounts.add(self)

    def can_allocate(self, byte_count: int, growth_bytes: int = 0) -> bool:
        """Whether there is memory for a stream, and for the `growth_bytes` that it adds to a table.

        An account's first stream is always admitted.
        """
        is_granted = self.used_bytes + byte_count <= self._granted_bytes
        if not self.used_bytes or (is_granted and growth_bytes <= _MIN_GRANT_BYTES):
            return True
        if time.monotonic() < self._retry_time:
            return False
        grant_bytes = max(byte_count, _MIN_GRANT_BYTES, self.used_bytes // 32)
        total_bytes = grant_bytes + sum(account.used_bytes for account in _accounts)
        required_bytes = 2 * total_bytes + min(total_bytes, _MAX_WORKING_BYTES) + growth_bytes
        if measure_free_bytes() < required_bytes:
            self._retry_time = time.monotonic() + _RETRY_SECONDS
            return False
        self._granted_bytes = max(self._granted_bytes, self.used_bytes + grant_bytes)
        return True


def measure_free_bytes() -> int:
    """The least that physical memory, the resource limits and the cgroups leave to this process."""
    free_bytes = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free_bytes.append(limit - used_bytes)
        free_bytes += read_cgroup_free_bytes(Path("/"))
    return min(free_bytes)


def read_cgroup_free_bytes(root: Path) -> Iterator[int]:
    """For the process's cgroup and each ancestor with a limit. The page cache counts as free."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(name.lstrip("/"))
        for directory in (root / mount / each for each in (group, *group.parents)):
            try:
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                words = (directory / "memory.stat").read_text().split()
            except OSError, ValueError:  # It is not mounted here, or its limit is "max".
                continue
            statistics = dict(zip(words[::2], words[1::2], strict=True))
            cached = (statistics.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            yield limit - usage + sum(map(int, cached))
