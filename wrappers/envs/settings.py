"""The settings of a run that decide how its environments are built and read. `RunArgs` has them, and explains them."""

from typing import Any, ClassVar, Literal, Protocol


class EnvSettings(Protocol):
    algorithm: ClassVar[str]
    takes_images: ClassVar[bool]
    takes_many_choices: ClassVar[bool]
    takes_dependent_choices: ClassVar[bool]
    takes_any_number_of_units: ClassVar[bool]
    takes_things: ClassVar[bool]

    env_id: str
    env_kwargs: dict[str, Any]
    env_wrappers: list[str]
    parameter_bounds: dict[str, Any] | None
    ownership: dict[str, Any] | None
    max_episode_steps: int | None
    max_sequence_length: int
    seed: int
    vectorization: Literal["auto", "sync", "async"]
    num_workers: int | None
    index_kwarg: str | None
    init_from: str | None
    log_info: list[str]
    limit: dict[str, Any]


def workers_asked_for(vectorization: str, num_workers: int | None, num_envs: int = 1) -> int:
    """How many processes are to build and step the copies. With none, `auto` may yet move copies to some."""
    if vectorization == "sync":
        return 0
    return min(num_envs, num_workers or (num_envs if vectorization == "async" else 0))
