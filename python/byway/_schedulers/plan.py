"""What a scheduler is asked to run."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

# What to do, the number of the supervisor, and the id of its process. A process is ended at once
# (`end`), or unless it exits soon (`release`), or gets a successor (`succeed`).
type Order = tuple[str, int, int]

# They end when the cluster stops.
type Orders = Iterable[Order]

type Report = Callable[[Failure], None]


class Failure(NamedTuple):
    """Why a supervisor, or the whole scheduler, has given up."""

    cause: str
    supervisor: int | None = None
    # Whether it has given up only a successor.
    is_successor: bool = False


class SchedulerError(RuntimeError):
    """The workers cannot be placed, or one cannot be kept up."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The cluster's flags, as `crates/cli/src/scheduler.rs` writes them."""

    host: str | None
    port: int
    credentials: str = dataclasses.field(repr=False)
    workers: int
    spares: int
    gpus: int
    flags: list[str]
    variables: list[tuple[str, str]]
    max_restarts: int
    ray_address: str | None
    ray_resources: list[tuple[str, float]]
    ray_strategy: str
    slurm_folder: str | None

    def with_default_host(self, host: str) -> Self:
        return dataclasses.replace(self, host=self.host or host)

    @property
    def supervisors(self) -> int:
        return self.workers + self.spares

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in str(self.host) else f"{self.host}:{self.port}"
