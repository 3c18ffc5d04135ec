"""The four ways to build a time step."""

from typing import Any

import numpy as np
import optree
from gymnasium import Space
from gymnasium.vector.utils import create_empty_array

from wrappers.errors import UsageError
from wrappers.timestep._backend import convert, device_of, is_tensor
from wrappers.timestep._batch import zero_item
from wrappers.timestep._record import StepType, TimeStep, checked_reward_shape

_Shape = tuple[int, ...]


def restart(
    observation: Any,
    action_space: Space,
    batched: bool = False,
    *,
    reward_shape: _Shape = (),
    env_id: Any = None,
    env_info: dict[str, Any] | None = None,
) -> TimeStep:
    """The FIRST step of an episode. Its zero ``prev_action`` is a placeholder, and may lie outside the space.

    >>> from gymnasium.spaces import Discrete
    >>> restart(np.zeros((3, 4)), Discrete(2), batched=True).env_id
    array([0, 1, 2], dtype=int32)
    """
    batch: _Shape = ()
    if batched:
        leaves = optree.tree_leaves(observation)
        if not leaves or np.ndim(leaves[0]) == 0:
            raise UsageError("observation has no batch axis. Add one, or pass batched=False.")
        batch = (len(leaves[0]),)
    action = create_empty_array(action_space, batch[0]) if batched else zero_item(action_space)
    reward = np.zeros(batch + checked_reward_shape(reward_shape))
    return _build(StepType.FIRST, observation, action, reward, 1, reward_shape, env_id, env_info)


def transition(
    observation: Any,
    prev_action: Any,
    reward: Any,
    discount: Any = 1,
    *,
    reward_shape: _Shape = (),
    env_id: Any = None,
    env_info: dict[str, Any] | None = None,
) -> TimeStep:
    """A MID step. It is batched when ``reward`` has one axis more than ``reward_shape``.

    >>> transition(np.zeros(4), prev_action=1, reward=[0.5, 2], reward_shape=(2,)).step_type
    array(1, dtype=int32)
    """
    values = discount if is_tensor(discount) else np.asarray(discount)
    # Tensors on the meta device have no values to check.
    if not getattr(values, "is_meta", False) and not ((values >= 0) & (values <= 1)).all():
        raise UsageError(f"discount must lie between 0 and 1, got {discount}.")
    return _build(StepType.MID, observation, prev_action, reward, discount, reward_shape, env_id, env_info)


def termination(
    observation: Any,
    prev_action: Any,
    reward: Any,
    *,
    reward_shape: _Shape = (),
    env_id: Any = None,
    env_info: dict[str, Any] | None = None,
) -> TimeStep:
    """The LAST step of an episode that has no future, so its discount is 0.

    >>> termination(np.zeros(4), prev_action=1, reward=5).discount
    array(0., dtype=float32)
    """
    return _build(StepType.LAST, observation, prev_action, reward, 0, reward_shape, env_id, env_info)


def truncation(
    observation: Any,
    prev_action: Any,
    reward: Any,
    *,
    reward_shape: _Shape = (),
    env_id: Any = None,
    env_info: dict[str, Any] | None = None,
) -> TimeStep:
    """The LAST step of an episode that was cut short. Its future still counts, so its discount is 1.

    >>> truncation(np.zeros(4), prev_action=1, reward=5).discount
    array(1., dtype=float32)
    """
    return _build(StepType.LAST, observation, prev_action, reward, 1, reward_shape, env_id, env_info)


def _build(
    step_type: StepType,
    observation: Any,
    prev_action: Any,
    reward: Any,
    discount: Any,
    reward_shape: _Shape,
    env_id: Any,
    env_info: dict[str, Any] | None,
) -> TimeStep:
    device = device_of(observation)
    reward = convert(reward, device, "float32")
    batch = _batch_shape(tuple(reward.shape), checked_reward_shape(reward_shape))
    if batch:
        _check_leading_size("observation", observation, batch)
        _check_leading_size("prev_action", prev_action, batch)
    if env_id is None:
        env_id = np.arange(*batch) if batch else 0

    def per_row(name: str, value: Any, dtype: str) -> Any:
        if (shape := tuple(np.shape(value))) not in ((), batch):
            raise UsageError(
                f"{name} has shape {shape}, but the batch has shape {batch}. Give one value, or one a row."
            )
        return convert(convert(np.zeros(batch), device, dtype) + convert(value, device, dtype), device)

    return TimeStep(
        step_type=per_row("step_type", step_type, "int32"),
        reward=reward,
        discount=per_row("discount", discount, "float32"),
        observation=observation,
        prev_action=optree.tree_map(lambda leaf: leaf if isinstance(leaf, str) else convert(leaf, device), prev_action),
        env_id=per_row("env_id", env_id, "int32"),
        env_info={} if env_info is None else env_info,
    )


def _batch_shape(shape: _Shape, reward_shape: _Shape) -> _Shape:
    if shape == reward_shape:
        return ()
    if shape[1:] == reward_shape:
        return shape[:1]
    raise UsageError(
        f"reward has shape {shape}, but must have reward_shape {reward_shape}, after at most one batch axis."
    )


def _check_leading_size(name: str, nest: Any, batch: _Shape) -> None:
    for path, leaf in zip(*optree.tree_flatten_with_path(nest)[:2], strict=True):
        if (shape := tuple(np.shape(leaf)))[:1] != batch:
            where = name + "".join(f"[{key!r}]" for key in path)
            raise UsageError(
                f"{where} has shape {shape}, but the batch has {batch[0]} rows. "
                "Give every leaf that leading size, or pass reward_shape if the reward is a vector."
            )
