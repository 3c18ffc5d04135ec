"""Copies of an environment as the scripts drive them: observation vectors in, canonical actions out."""

import contextlib
import functools
import inspect
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from wrappers.actions import ActionLayout, VectorCanonicalAction
from wrappers.actions._columns import counted
from wrappers.actions._mask_tracking import MaskTracker
from wrappers.envs import AsyncEnvs, make_env
from wrappers.envs._real import is_atari
from wrappers.envs.make import find_spec, is_benchmark_task
from wrappers.errors import UsageError
from wrappers.timestep import TransitionStream
from wrappers.training.settings.args import RunArgs
from wrappers.training.task.task import Task, decodable

_MAX_WORKERS = 512
_MAX_CHOICES_AT_ONCE = 10_000
_INFO_KEYS = ("steps", "is_success", "life_lost")
_OLD_INTERFACE = (
    "Gymnasium needs reset(self, *, seed=None, options=None) to return (observation, info), and step to return "
    "(observation, reward, terminated, truncated, info). Port it, or register it with old Gym and use OldGym-v0."
)


class Episodes(NamedTuple):
    """Finished episodes, one entry each. `successes` is NaN where the environment did not say."""

    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray


_NO_EPISODES = Episodes(np.zeros(0), np.zeros(0, np.int64), np.zeros(0))


class Step(NamedTuple):
    """One true transition from each copy. Where an episode ended, `next_observation` is its last observation."""

    observation: np.ndarray  # [N, S]
    choice: np.ndarray  # [N, C], or joint ones [N], as the script gave them
    parameters: np.ndarray  # [N, P]
    reward: np.ndarray  # [N]
    next_observation: np.ndarray  # [N, S]
    terminated: np.ndarray  # [N]
    truncated: np.ndarray  # [N]
    duration: np.ndarray  # [N]

    @property
    def lost(self) -> np.ndarray:
        """[N], true where a copy failed and was restarted. Nothing happened there, and it took no time."""
        return np.signbit(self.duration)  # the mark is a duration of -0.0, as scripts unpack exactly these fields


def read_task(args: RunArgs, saved_as_joint: bool = False) -> Task:
    """Build one copy to learn its spaces. Only a reset shows whether it has masks, and in which form.

    The choices stay independent unless the script, a mask over their combinations, or a saved run needs the joint view.
    """
    with contextlib.closing(_make_env(args)) as env:
        actions = ActionLayout(env.action_space, args.ownership)
        _require_few_enough(actions, args)
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=None, options=None)
        except TypeError:
            raise UsageError(f"The environment's reset lacks seed or options. {_OLD_INTERFACE}") from None
        masks = MaskTracker(actions, env, joint=None if args.takes_many_choices and not saved_as_joint else True)
        masks.reset(*env.reset(seed=args.seed))
        if masks.mask is None and _has_inner_mask(env.observation_space):
            warnings.warn(
                "The observation has an action_mask inside one of its parts. That is taken for a reading, so forbidden "
                'values may be sent. Put the masks in info["action_mask"], nested like the action space.',
                stacklevel=1,
            )
        return Task(
            env.observation_space,
            actions,
            masked=masks.mask is not None,
            observation_range=env.metadata.get("observation_range"),
            takes_images=args.takes_images,
            frame_stack=env.stack_size if isinstance(env, gym.wrappers.FrameStackObservation) else 1,
            joint=masks.joint,
            max_sequence_length=args.max_sequence_length,
        )


def _has_inner_mask(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict):
        return "action_mask" in space.spaces or any(map(_has_inner_mask, space.values()))
    return isinstance(space, gym.spaces.Tuple) and any(map(_has_inner_mask, space.spaces))


def _require_few_enough(actions: ActionLayout, args: RunArgs) -> None:
    if (at_once := len(actions.choice_sizes)) > _MAX_CHOICES_AT_ONCE:
        raise UsageError(
            f"An action makes {at_once:,} choices at once, and the limit is {_MAX_CHOICES_AT_ONCE:,}. "
            "Control the units in groups, or one group a step."
        )
    if actions.num_choices >= 2**63 and not args.takes_many_choices:
        raise UsageError(
            f"{args.algorithm} numbers the combinations of an action's choices, and these {at_once:,} make "
            f"{counted(actions.num_choices)} joint choices. Use algos/ppo.py, which keeps them independent."
        )


def is_compiled(args: RunArgs) -> bool:
    """Whether the copies will be one of our compiled batches, in which more copies cost next to nothing."""
    return args.vectorization == "auto" and is_benchmark_task(find_spec(args.env_id))


class Environments:
    """Copies of the task that restart by themselves, so that every step of every copy is a true transition.

    In `training` on Atari, a `Step` has the reward's sign and ends at a lost life. `Episodes` stay whole and true.
    """

    def __init__(self, args: RunArgs, task: Task, num_envs: int, training: bool = False) -> None:
        self.task, self.num_envs = task, num_envs
        self.interrupted = np.zeros(num_envs, bool)
        self._trains_on_atari = training and is_atari(find_spec(args.env_id).id)
        self._envs = _make_vector_env(args, task, num_envs)
        self._stream = TransitionStream(self._envs)
        if is_compiled(args):  # compile now, before anything is timed
            self.reset(seed=0)
            self.step(*self.random_actions())

    @property
    def observation(self) -> np.ndarray:
        """What to act on next, [N, S]."""
        return self._stream.observation

    def reset(self, seed: int) -> None:
        self._stream.reset(seed=seed)
        self._random = np.random.default_rng([seed, 1])  # not the stream that copy 0 gets from this seed
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._require_finite("observation", self.observation)

    def random_actions(self) -> tuple[np.ndarray, np.ndarray]:
        """Uniform allowed choices for each copy, with uniform parameters in the slots they use and 0 in the rest.

        The choices are [N, C], or joint ones [N] if the task is seen so.
        """
        task, layout = self.task, self.task.actions
        sizes = np.array(task.choice_sizes)
        if task.masked:  # of each choice's allowed values, the one that draws the highest number
            allowed, starts = self.observation[:, -sizes.sum() :] > 0, np.cumsum(sizes) - sizes
            draws = np.where(allowed, self._random.random(allowed.shape), -1)
            is_highest = draws == np.maximum.reduceat(draws, starts, axis=1).repeat(sizes, axis=1)
            choice = np.maximum.reduceat(is_highest * np.arange(sizes.sum()), starts, axis=1) - starts
            choice = choice[:, 0] if task.joint else choice
        elif task.joint:
            choice = self._random.integers(layout.num_choices, size=self.num_envs)
        else:
            choice = self._random.integers(sizes, size=(self.num_envs, len(sizes)))
        if not layout.num_parameters:
            return choice, np.empty((self.num_envs, 0), np.float32)
        used = layout._columns.slots(layout._columns.split(choice) if task.joint else choice) >= 0
        return choice, (self._random.uniform(-1, 1, used.shape) * used).astype(np.float32)

    def step(self, choice: np.ndarray, parameters: np.ndarray) -> tuple[Step, Episodes]:
        """Step every copy. Also return the episodes that ended, in the order of their copies."""
        if parameters.size and np.count_nonzero(np.isfinite(parameters)) < parameters.size:
            raise UsageError("Training diverged: the policy gave a NaN or infinite action. Try lower learning rates.")
        try:
            new = self._stream.step((decodable(choice), parameters))
        except ValueError as error:
            if "(expected 5, got 4)" in str(error):
                raise UsageError(f"The environment's step returns four values. {_OLD_INTERFACE}") from error
            raise
        self._lengths += 1
        self._require_finite("observation", new.next_observation)
        self._require_finite("reward", new.reward)
        self._returns += new.reward
        ended = new.terminated | new.truncated
        episodes = self._finish(ended, new.info) if np.count_nonzero(ended) else _NO_EPISODES
        reward, terminated = new.reward, new.terminated
        if self._trains_on_atari:
            reward, terminated = np.sign(reward), terminated | (new.info["life_lost"] > 0)
        outcome = reward, new.next_observation, terminated, new.truncated, new.duration
        return Step(new.observation, choice, parameters, *outcome), episodes

    def close(self) -> None:
        self._envs.close()

    def _finish(self, ended: np.ndarray, info: dict[str, Any]) -> Episodes:
        successes = np.where(ended & info.get("_is_success", False), info.get("is_success", 0.0), np.nan)
        episodes = Episodes(self._returns[ended], self._lengths[ended], successes[ended])
        self._returns[ended], self._lengths[ended] = 0, 0
        self._require_finite("observation", self.observation)  # a reset's, before a policy is blamed for it
        return episodes

    def _require_finite(self, name: str, values: np.ndarray) -> None:
        if values.dtype != np.uint8 and np.count_nonzero(np.isfinite(values)) < values.size:  # quicker than all()
            step = self._lengths[np.argwhere(~np.isfinite(values))[0, 0]]
            raise UsageError(
                f"The environment gave a NaN or infinite {name} at {f'step {step}' if step else 'the reset'} of an "
                "episode. Correct it there, or wrap it to replace such values."
            )


class _ScriptView(gym.Wrapper):
    """One copy of the user's environment, with the task's vectors and canonical actions.

    Of `info` only what the scripts read is kept, as floats: batching takes each key's dtype from the first copy.
    """

    def __init__(self, env: gym.Env, task: Task) -> None:
        super().__init__(env)
        self._task, self._masks = task, MaskTracker(task.actions, env, task.joint)
        self._decode: Callable[..., Any] = task.actions.decode
        if isinstance(task.actions.space, gym.spaces.Discrete):  # its actions cannot be written to, so they can be kept
            decode = functools.cache(lambda choice: task.actions.decode(choice, ()))
            self._decode = lambda choice, parameters: decode(choice)
        low, high = (0, 255) if task.image_shape else (-np.inf, np.inf)
        self.observation_space = gym.spaces.Box(low, high, (task.observation_size,), task.observation_dtype)
        parameters = gym.spaces.Box(-1, 1, (task.actions.num_parameters,))
        choices = (
            gym.spaces.Discrete(*task.choice_sizes) if task.joint else gym.spaces.MultiDiscrete([*task.choice_sizes])
        )
        self.action_space = gym.spaces.Tuple((choices, parameters))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # some environments draw from the global generators, which forked workers would share
            random.seed(seed)
            np.random.seed(seed)
        observation, info = self.env.reset(seed=seed, options=options)
        self._masks.reset(observation, info)
        return self._task.flatten(observation, self._masks.mask), {}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(self._decode(*action))
        kept = {key: _number(key, info[key]) for key in _INFO_KEYS if info.get(key) is not None}
        self._masks.step(observation, info, terminated, truncated)
        vector = self._task.flatten(observation, self._masks.mask)
        return vector, _number("reward", reward), bool(terminated), bool(truncated), kept


class _SyncCopies(SyncVectorEnv):
    """Steps `_ScriptView`s in turn. Gymnasium's step serves any space, and takes longer than a small environment's."""

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rows, infos = [], dict[str, Any]()
        choices = actions[0].tolist() if actions[0].ndim == 1 else actions[0]  # an int decodes quickest
        for index, (env, choice) in enumerate(zip(self.envs, choices, strict=True)):
            observation, reward, terminated, truncated, info = env.step((choice, actions[1][index]))
            if terminated or truncated:
                info = {"final_obs": observation, "final_info": info}
                observation, _ = env.reset()
            rows.append((observation, reward, terminated, truncated))
            infos = self._add_info(infos, info, index)
        observations, rewards, terminations, truncations = map(np.array, zip(*rows, strict=True))
        return observations, rewards, terminations, truncations, infos


def _number(name: str, value: Any) -> float:
    """What is computed from a Box(1) is often an array of one."""
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise UsageError(f"The environment gave {value!r:.200} as its {name}. Make that one number.") from None


def _env_kwargs(args: RunArgs) -> dict[str, Any]:
    limit = {} if args.max_episode_steps is None else {"max_episode_steps": args.max_episode_steps}
    return {**args.env_kwargs, **limit}


def _make_env(args: RunArgs, **more: Any) -> gym.Env:
    return make_env(args.env_id, **_env_kwargs(args) | more)


def make_copy(args: RunArgs, task: Task, **more: Any) -> gym.Env:
    """One copy with the task's vectors and canonical actions. `more` adds to the environment's arguments."""
    return _ScriptView(_make_env(args, **more), task)


def _make_vector_env(args: RunArgs, task: Task, num_envs: int) -> VectorEnv:
    if is_compiled(args):
        kwargs: dict[str, Any] = _env_kwargs(args) | {"autoreset_mode": AutoresetMode.SAME_STEP}
        kwargs.pop("disable_env_checker", None)  # an argument of gymnasium.make, not of the task
        envs = gym.make_vec(find_spec(args.env_id).id, num_envs, **kwargs)
        return VectorCanonicalAction(envs, task.actions.ownership)
    copies = [functools.partial(make_copy, args, task)] * num_envs
    if args.vectorization != "async":
        return _SyncCopies(copies, autoreset_mode=AutoresetMode.SAME_STEP)
    if num_envs > _MAX_WORKERS:
        raise UsageError(f"--vectorization async starts a process for each copy. Keep --num-envs to {_MAX_WORKERS}.")
    return AsyncEnvs(copies, ignore_signals=True, autoreset_mode=AutoresetMode.SAME_STEP)
