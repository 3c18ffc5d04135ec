"""Clips of a policy at play."""

import contextlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from wrappers.actions.layout import decodable
from wrappers.envs.policy import BatchPolicy, StatefulPolicy
from wrappers.envs.recipe import Recipe
from wrappers.envs.sharing import excused
from wrappers.envs.surroundings import OwnFolder
from wrappers.envs.task import Task
from wrappers.envs.view import ScriptView
from wrappers.errors import UsageError
from wrappers.training.run.writing import replacing
from wrappers.training.settings.args import RunArgs

_SHORTEST_SECONDS, _LONGEST_SECONDS = 5, 60
_MIN_SIDE = 240


class Camera:
    """One more copy of the environment, and the only one that draws. Building it shows whether it can."""

    @excused()
    def __init__(self, args: RunArgs, task: Task, device: torch.device, number: int = 0) -> None:
        if not importlib.util.find_spec("imageio_ffmpeg"):
            raise UsageError(
                '--capture-video needs the video extra. In the HybridRL folder, run: pip install -e ".[video]"'
            )
        self._folder = OwnFolder()
        with self._folder, contextlib.ExitStack() as cleanup:
            try:
                self._view = ScriptView(Recipe(vars(args)), task, number, render_mode="rgb_array")
                self._env = cleanup.enter_context(self._view.env)
                self._view.reset(args.seed)
                picture(self._env.render())
            except (UsageError, NotImplementedError, ImportError, gym.error.Error) as error:
                raise UsageError(
                    f'--capture-video needs {args.env_id} to draw with render_mode="rgb_array". Make it do so, or '
                    f"leave that flag out. Trying gave: {str(error) or 'no render method'}"
                ) from None
            cleanup.pop_all()
        self._device, self._fps = device, float(self._env.metadata.get("render_fps") or 30)

    @excused()
    def record(self, policy: BatchPolicy, seed: int, path: Path, each_step: Callable[[], None]) -> None:
        """Write an MP4 of whole episodes that lasts a few seconds, or of the first minute of a long one."""
        import imageio_ffmpeg  # type: ignore[import-untyped]

        frames = itertools.islice(
            self._in_own_folder(self._frames(policy, seed)), int(_LONGEST_SECONDS * self._fps) + 1
        )
        first = next(frames)
        path.parent.mkdir(exist_ok=True)
        options = {"fps": self._fps, "codec": "libx264", "macro_block_size": 2, "output_params": ["-f", "mp4"]}
        with (
            replacing(path) as partial,  # a full path, as ffmpeg reads a:b as a URL, and -a as a flag
            contextlib.closing(imageio_ffmpeg.write_frames(str(partial), first.shape[1::-1], **options)) as writer,
        ):
            writer.send(None)
            for frame in itertools.chain([first], frames):
                each_step()
                if frame.shape != first.shape:
                    raise UsageError(f"render() changed its size from {first.shape} to {frame.shape}.")
                writer.send(frame)

    @excused()
    def close(self) -> None:
        with self._folder:
            self._env.close()

    def _in_own_folder(self, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        while True:
            with self._folder:
                frame = next(frames, None)
            if frame is None:
                return
            yield frame

    def _frames(self, policy: BatchPolicy, seed: int) -> Iterator[np.ndarray]:
        shown = 0
        while shown < _SHORTEST_SECONDS * self._fps:
            observation = self._view.reset(None if shown else seed)
            if isinstance(policy, StatefulPolicy):
                policy.reset(torch.ones(1, dtype=torch.bool, device=self._device))
            yield picture(self._env.render())
            shown, ended = shown + 1, False
            while not ended:
                choice, parameters = policy(torch.as_tensor(observation[None], device=self._device))
                action = decodable(choice.cpu().numpy())[0], parameters[0].cpu().numpy()
                observation, (_, terminated, truncated, *_) = self._view.step(*action)
                yield picture(self._env.render())
                shown, ended = shown + 1, bool(terminated or truncated)


def picture(rendered: Any) -> np.ndarray:
    """RGB bytes with even sides, as H.264 needs. Floats run from 0 to 1, and a small grid is enlarged.

    >>> picture(np.ones((10, 7))).shape
    (240, 168, 3)
    """
    frame = np.asarray(rendered)
    if frame.ndim not in (2, 3) or not frame.size or np.atleast_3d(frame).shape[2] not in (1, 3, 4):
        raise UsageError(f"render() returned {rendered!r:.60}, and not an array [height, width, 3].")
    if frame.dtype.kind in "fb" and frame.max() <= 1:
        frame = frame * 255
    frame = np.atleast_3d(frame)[..., :3].astype(np.uint8)
    if (scale := _MIN_SIDE // max(frame.shape[:2])) > 1:
        frame = frame.repeat(scale, axis=0).repeat(scale, axis=1)
    height, width, channels = frame.shape
    return np.ascontiguousarray(np.pad(frame, [(0, height % 2), (0, width % 2), (0, 3 - channels)], mode="edge"))
