"""What other processes have used."""

import time
from pathlib import Path

MIB = 1 << 20


def cpu_seconds(pid: int) -> float:
    """The processor time of all its threads, to the nanosecond."""
    # This is the clock that `clock_getcpuclockid` gives on Linux.
    return time.clock_gettime((~pid << 3) | 2)


def resident_bytes(pid: int) -> int:
    return _status_bytes(pid, "VmRSS")


def peak_bytes(pid: int) -> int:
    """The most memory that it has had resident."""
    return _status_bytes(pid, "VmHWM")


def reset_peak() -> None:
    """Makes this process's peak what it has resident now."""
    Path("/proc/self/clear_refs").write_text("5")


def _status_bytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) << 10
