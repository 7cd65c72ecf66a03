"""How much memory is free, so that a task can be refused before it allocates."""

from contextlib import suppress
from pathlib import Path

import psutil

# Where cgroups v2 and v1 keep the memory limit of a container or a SLURM job: the controller's
# folder, the file with the limit, and the key in memory.stat for the bytes in use.
_CGROUP_FILES = (
    ("", "memory.max", "anon"),
    ("memory", "memory.limit_in_bytes", "total_rss"),
)


def host_memory() -> int:
    """Return the bytes that this process can still take."""
    free = psutil.virtual_memory().available
    paths = {"/"}
    with suppress(OSError):
        paths |= {line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().split()}
    for controller, limit_file, used_key in _CGROUP_FILES:
        for cgroup in paths:
            for path in (Path(cgroup), *Path(cgroup).parents):
                folder = Path("/sys/fs/cgroup", controller, *path.parts[1:])
                with suppress(OSError, ValueError):
                    limit = int((folder / limit_file).read_text())
                    counts = (folder / "memory.stat").read_text().split()
                    free = min(free, limit - int(counts[counts.index(used_key) + 1]))
    return free


def require_memory(needed: float, task: str, remedy: str, free: float | None = None) -> None:
    """Refuse a task that needs more bytes than are free."""
    free = host_memory() if free is None else free
    if needed > free:
        raise ValueError(
            f"{task} needs about {needed / 1e9:.3g} GB of memory but {free / 1e9:.3g} GB is "
            f"available. {remedy}"
        )
