"""What a scheduler is asked to run."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Self

# The slot and process id of each worker that the controller declares lost. They end when it stops.
type Losses = Iterable[tuple[int, int]]

# Says why a slot will stay empty.
type Report = Callable[[str], None]


class SchedulerError(RuntimeError):
    """The workers cannot be placed, or one cannot be kept up."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The cluster's flags, as `crates/cli/src/scheduler.rs` writes them."""

    host: str | None
    port: int
    credentials: str = dataclasses.field(repr=False)
    workers: int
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
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in str(self.host) else f"{self.host}:{self.port}"
