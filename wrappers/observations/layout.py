"""Observations of any space, and the masks and bounds that come with them, as one vector."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike

from wrappers.actions import ActionLayout
from wrappers.actions.bounds import ActionBounds
from wrappers.actions.mask_bits import MaskBits
from wrappers.actions.mask_tracking import checked_mask, find_mask
from wrappers.errors import UsageError
from wrappers.observations.flattening import Flattener, ReadingError, Slate, flat_rows
from wrappers.observations.nesting import map_spaces, parts, row_of
from wrappers.observations.offsets import Offsets, map_readings, widened
from wrappers.observations.sequences import has_sequence, padded, padded_space, unflattened
from wrappers.observations.space_data import space_to_data

_MASK_KEY = "action_mask"
_MAX_OBSERVATION_SIZE = 2**18
_MIN_IMAGE_SIDE = 5


class ObservationLayout:
    """An environment's observations as a script sees them.

    An observation of any form becomes one float32 vector, with `Discrete` parts one-hot. If the environment has masks,
    the vector ends with the mask: it is part of the state, and so it reaches replay and networks with no further work.
    A `Sequence` is padded to `max_sequence_length` items. A reading such as a Unix time first loses its `offsets`.

    If the task is `bounded`, the last of the readings are the step's action bounds: the D lows, then the D highs, at
    `bound_places` [2, D]. `action_bounds` reads them from an `info`.

    The actions are C choices, and a mask is their rows side by side. With `joint` they are seen as one choice among
    the K combinations instead, and a mask has K entries. A single choice is its own joint view.
    If they are `dependent`, a mask has K entries too, but only the values that occur in it are shown, as rows. The mask
    follows as bits, which no network should read: the first `state_size` entries are the rest.

    With `takes_images`, the pixels of any images come first, channels first, and `split` takes them apart again. If
    one image is all there is to see, it has an `image_shape` and the vector is of bytes. `frame_stack` then says that
    its channels are that many frames, oldest first, of which each step brings one.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        actions: ActionLayout,
        masked: bool = False,
        observation_range: ArrayLike | None = None,
        takes_images: bool = False,
        frame_stack: int = 1,
        joint: bool = True,
        max_sequence_length: int = 32,
        bounded: bool = False,
        dependent: bool = False,
    ) -> None:
        self.observation_space, self.actions, self.masked = observation_space, actions, masked
        self.bounded, self.action_bounds = bounded, ActionBounds(actions) if bounded else None
        self.joint = joint or len(actions.choice_sizes) < 2
        self.dependent, self.joint_mask = dependent, self.joint or dependent  # whether a checked mask has K entries
        self.mask_bits = MaskBits(actions.choice_sizes) if dependent else None
        self.choice_sizes = (actions.num_choices,) if self.joint else actions.choice_sizes
        self.observation_range = None if observation_range is None else np.asarray(observation_range).tolist()
        self.space_data, self.given_stack = space_to_data(observation_space), frame_stack
        self.reading_space = observation_space
        if isinstance(observation_space, spaces.Dict) and (masked or actions.choice_sizes):
            self.reading_space = spaces.Dict([item for item in observation_space.items() if item[0] != _MASK_KEY])
        self.declared_space = self.reading_space
        self.sequence_length = max_sequence_length if has_sequence(self.declared_space) else 0
        self.reading_space = padded_space(self.declared_space, self.sequence_length)
        observed = spaces.flatdim(self.reading_space)
        self._has_fixed_shapes = observed and all(part.shape is not None for _, part in parts(self.declared_space))
        self.num_readings = observed + 2 * actions.num_slots * bounded
        self.bound_places = np.arange(observed, self.num_readings).reshape(2, -1)
        filler = actions.structure.filler
        self.bound_offsets = filler * (10 * (actions.high - actions.low) < np.abs(filler))  # as for a radio band
        self.state_size = self.num_readings + (sum(self.choice_sizes) if masked else 0)
        self.observation_size = self.state_size + (self.mask_bits.num_words if self.mask_bits else 0)
        self.mask_columns = slice(self.num_readings, self.state_size) if masked else None
        if not 0 < self.observation_size <= _MAX_OBSERVATION_SIZE:
            raise UsageError(
                f"An observation makes {self.observation_size:,} numbers, and the scripts take 1 to "
                f"{_MAX_OBSERVATION_SIZE:,}. Wrap the environment to change what it observes"
                + (", or lower --max-sequence-length." if self.sequence_length else ".")
            )
        self.image_shapes: list[tuple[int, int, int]] = []
        self._brightest: list[int] = []
        self.reading_order: np.ndarray | slice = slice(None)  # from Gymnasium's flat readings to ours
        if takes_images:
            self._find_images(is_stack=frame_stack > 1)
        self._image_sizes = [math.prod(shape) for shape in self.image_shapes]
        self.num_pixels = sum(self._image_sizes)
        self.vector_size = self.state_size - self.num_pixels
        self.image_shape = self.image_shapes[0] if self._image_sizes == [self.num_readings] and not dependent else None
        self.frame_stack = frame_stack if self.image_shape and self.image_shape[0] % frame_stack == 0 else 1
        self.observation_dtype: Any = np.uint8 if self.image_shape else np.float32
        self.set_offsets({})

    def set_offsets(self, offsets: Offsets) -> None:
        """Subtract these from the readings from now on. Do so before any environment or network is built."""
        self.offsets = dict(offsets)

        def precise(name: str, box: spaces.Space) -> spaces.Space:
            """An environment may give float64 for a Box of float32, and int64 for one of int32."""
            if name not in offsets or not isinstance(box, spaces.Box):
                return box
            dtype = offsets[name].dtype
            if dtype.kind == "i" and box.dtype.kind != "i":
                dtype = np.dtype(np.float64)
            return spaces.Box(box.low.astype(dtype), box.high.astype(dtype), box.shape, dtype.type)

        def shifted(name: str, box: spaces.Space) -> spaces.Space:
            if name not in offsets or not isinstance(box, spaces.Box):
                return box
            low, high = (np.asarray(bound.astype(float) - offsets[name]) for bound in (box.low, box.high))
            return spaces.Box(low, high, box.shape, np.float64)

        self.unpadded_space = map_spaces(precise, self.declared_space) if offsets else self.declared_space
        self._shifted = map_spaces(shifted, self.declared_space) if offsets else self.declared_space
        self.reading_space = padded_space(self._shifted, self.sequence_length)
        # Gymnasium flattens to the declared type, which makes 0 of a reading of 0.9 in a Box of integers.
        self._as_given = self._shifted if self.image_shape else map_spaces(_with_fractions, self._shifted)
        self._flattener = Flattener(padded_space(self._as_given, self.sequence_length))

    def _find_images(self, is_stack: bool) -> None:
        """An image is a Box of bytes or bools with two or three axes, and room for a convolution."""
        pixels, others, end = [], [], 0
        for _, leaf in parts(self.reading_space):
            start, end = end, end + spaces.flatdim(leaf)
            places = np.arange(start, end)
            if isinstance(leaf, spaces.Box) and len(leaf.shape) in (2, 3) and leaf.dtype in (np.uint8, bool):
                image = np.atleast_3d(places.reshape(leaf.shape))
                if not (len(leaf.shape) == 3 and (is_stack or leaf.shape[0] < leaf.shape[2])):
                    image = image.transpose(2, 0, 1)
                channels, height, width = image.shape
                if min(height, width) >= _MIN_IMAGE_SIDE:
                    self.image_shapes.append((channels, height, width))
                    self._brightest.append(max(int(leaf.high.max()), 1))
                    pixels.append(image.ravel())
                    continue
            others.append(places)
        if pixels and (np.diff(order := np.concatenate([*pixels, *others, *self.bound_places])) != 1).any():
            self.reading_order = order

    def slate(self, vector: np.ndarray | None = None) -> Slate:
        vector = np.zeros(self.observation_size, self.observation_dtype) if vector is None else vector
        return self._flattener.slate(vector)

    def flatten(
        self, observation: Any, mask: Any = None, bounds: np.ndarray | None = None, slate: Slate | None = None
    ) -> np.ndarray:
        """One observation of the user's, and the checked mask and bounds that came with it, as a vector.

        That is a new one, or the `slate`'s, which is quicker.
        """
        vector = (slate := self.slate() if slate is None else slate).vector
        if self.image_shape:
            _require_whole_pixels(observation)
        if self.num_readings:
            try:
                fixed = (
                    map_readings(self._less_offset, self.declared_space, observation) if self.offsets else observation
                )
                fixed = padded(self._as_given, fixed, self.sequence_length) if self.sequence_length else fixed
                self._flattener.write(fixed, slate)
            except ReadingError:
                raise
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(
                    f"The observation {observation!r:.200} does not fit {self.observation_space!s:.200}. "
                    "Give one unbatched observation in the form that the environment declares, or several to "
                    "policy.batch."
                ) from error
        if self.action_bounds:
            vector[self.bound_places] = bounds - self.bound_offsets
        if type(self.reading_order) is not slice:
            vector[: self.num_readings] = vector[self.reading_order]
        if self.masked:
            vector[self.num_readings :] = self.mask_bits.pack(np.asarray(mask)) if self.mask_bits else mask
        return vector

    def flatten_batch(self, count: int, observations: Any, masks: Any = None, bounds: Any = None) -> np.ndarray:
        """The same for a vector environment's `count` rows."""
        if not self._has_fixed_shapes:
            rows = (row_of(observations, row, self.observation_space) for row in range(count))
            return np.array(
                list(map(self.flatten, rows, *([None] * count if x is None else x for x in (masks, bounds))))
            )
        if self.image_shape:
            _require_whole_pixels(observations)
        if self.offsets:
            observations = map_readings(self._less_offset, self.declared_space, observations)
        vectors = np.empty((count, self.observation_size), self.observation_dtype)
        readings = flat_rows(self._as_given, observations, count)
        if self.action_bounds:
            readings = np.hstack([readings, (bounds - self.bound_offsets).reshape(count, -1)])
        vectors[:, : self.num_readings] = readings[:, self.reading_order]
        if self.masked:
            vectors[:, self.num_readings :] = list(map(self.mask_bits.pack, masks)) if self.mask_bits else masks
        return vectors

    def unflatten(self, vector: np.ndarray) -> Any:
        """The inverse of `flatten`, to the precision of float32."""
        observation, space = self.readings_in(vector), self.observation_space
        if isinstance(space, spaces.Dict) and _MASK_KEY in space.spaces and self.masked:
            observation[_MASK_KEY] = self._as_observed(space[_MASK_KEY], self.mask_in(vector))
        return observation

    def readings_in(self, vector: np.ndarray) -> Any:
        """The observation that a vector was made of, without its mask."""
        readings = np.empty(self.num_readings, vector.dtype)
        readings[self.reading_order] = vector[: self.num_readings]
        observed = readings[: len(readings) - self.bound_places.size]
        observation = unflattened(self._shifted, observed, self.sequence_length)
        return map_readings(self._plus_offset, self.declared_space, observation) if self.offsets else observation

    def mask_in(self, vectors: np.ndarray) -> np.ndarray:
        """The checked masks that vectors were made with."""
        if self.mask_bits:
            return self.mask_bits.flags(vectors[..., self.state_size :])
        return vectors[..., self.num_readings :] > 0

    def bounds_in(self, vectors: np.ndarray) -> np.ndarray | None:
        """The action bounds [..., 2, D] inside vectors, to the precision of float32, or None if the task has none."""
        return vectors[..., self.bound_places] + self.bound_offsets if self.action_bounds else None

    def _less_offset(self, name: str, reading: Any) -> Any:
        return widened(reading) - self.offsets[name] if name in self.offsets else reading

    def _plus_offset(self, name: str, reading: np.ndarray) -> np.ndarray:
        if (offset := self.offsets.get(name)) is None:
            return reading
        return np.asarray(offset + (reading if (reading % 1).any() else reading.astype(offset.dtype)))

    def _as_observed(self, space: spaces.Space, allowed: np.ndarray) -> Any:
        """A mask in the form that the observation space declares."""
        sizes = np.array(self.actions.choice_sizes)
        forms = [allowed]
        if not self.joint_mask:  # or rows that are padded to the longest
            forms.append(is_value := np.arange(sizes.max()) < sizes[:, None])
            is_value[is_value.copy()] = allowed
        for flags in forms:
            if spaces.flatdim(space) == flags.size:
                mask = spaces.unflatten(space, flags.ravel().astype(np.int8))
                if np.array_equal(checked_mask(self.actions, mask, joint=self.joint_mask), allowed):
                    return mask
        raise UsageError(
            f"A teacher cannot be shown an action_mask of the form {space!s:.200}. Give it one flag for each value of "
            'each choice, in the order of the action space, or move it to info["action_mask"].'
        )

    def allowed(self, observation: torch.Tensor, choices: torch.Tensor | None = None) -> torch.Tensor | None:
        """The bool mask [..., sum(choice_sizes)] inside observation vectors, or None if there are no masks.

        For `dependent` choices, give those made, [B, C]. Each one's row is then what the earlier ones left it.
        """
        if self.mask_bits and choices is not None:
            return self.mask_bits.rows(observation[:, self.state_size :], choices)
        return observation[..., self.mask_columns] > 0 if self.masked else None

    def choose_in_turn(self, choose: Callable[[Any], torch.Tensor], observation: torch.Tensor) -> torch.Tensor:
        """Choices [B, C] from `choose(allowed)`. If they are `dependent`, it is called for one after another."""
        choices = choose(self.allowed(observation))
        for made in range(1, len(self.choice_sizes)) if self.dependent else ():
            choices = torch.cat([choices[:, :made], choose(self.allowed(observation, choices))[:, made:]], dim=1)
        return choices

    def images(self, observation: torch.Tensor) -> torch.Tensor:
        """The images [..., C, H, W] inside observation vectors, as floats from 0 to 1."""
        if self.image_shape is None:
            raise UsageError("These observations are not images. Check task.image_shape first.")
        return observation[..., : self.num_readings].unflatten(-1, self.image_shape) / self._brightest[0]

    def split(self, observation: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Each image [..., C, H, W] as floats from 0 to 1, and the rest, with any mask, as [..., vector_size]."""
        if self.dependent:
            observation = observation[..., : self.state_size]
        if not self.image_shapes:
            return [], observation
        *pixels, vector = observation.split_with_sizes([*self._image_sizes, self.vector_size], dim=-1)
        images = zip(pixels, self.image_shapes, self._brightest, strict=True)
        return [part.unflatten(-1, shape) / brightest for part, shape, brightest in images], vector.float()

    def observation_bounds(self, declared: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's range, less its offset: any `metadata["observation_range"]`, else or if `declared` its space."""
        usual = None if declared else self.observation_range
        low, high = np.zeros(self.observation_size), np.ones(self.observation_size)
        if self.action_bounds:
            low[self.bound_places] = self.actions.low - self.bound_offsets
            high[self.bound_places] = self.actions.high - self.bound_offsets
        if observed := spaces.flatdim(self.reading_space):
            with warnings.catch_warnings(action="ignore"):  # Gymnasium's, of its own cast for a OneOf
                flat: list[Any] = [spaces.flatten_space(part) for _, part in parts(self.reading_space)]
            bounds = np.array(usual or np.hstack([(box.low, box.high) for box in flat]), float)
            for bound, given in zip((low, high), bounds, strict=True):
                bound[:observed] = given - (self.flat_offsets() if usual else 0)
            for bound in low[: self.num_readings], high[: self.num_readings]:
                bound[:] = bound[self.reading_order]
        return low, high

    def flat_offsets(self) -> np.ndarray:
        """Of each reading in Gymnasium's flat order. It is 0 inside a `Sequence` or a `OneOf`, whose places vary."""
        rows = [np.empty(0)]
        for (name, part), (_, fixed) in zip(parts(self.declared_space), parts(self.reading_space), strict=True):
            offset = self.offsets.get(name) if isinstance(part, spaces.Box) else None
            rows.append(np.zeros(spaces.flatdim(fixed)) if offset is None else np.broadcast_to(offset, part.shape))
        return np.concatenate(rows, axis=None)

    def vector_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The same for the vector that `split` gives."""
        low, high = self.observation_bounds()
        return low[self.num_pixels : self.state_size], high[self.num_pixels : self.state_size]

    def user_observation(self, observation: Any, info: Mapping[str, Any] | None = None) -> torch.Tensor:
        """The user's own observation, and its `info` if there are masks or bounds, as a batch of one vector."""
        return torch.from_numpy(self.read_user(observation, info)[0])[None]

    def read_user(self, observation: Any, info: Mapping[str, Any] | None) -> tuple[np.ndarray, np.ndarray | None]:
        """That vector, and any action bounds in their full precision."""
        bounds = self.action_bounds.read(info) if self.action_bounds else None
        mask = find_mask(observation, info) if self.masked else None
        if self.masked and mask is None:
            raise UsageError(
                "This policy was trained with action masks. Call policy(observation, info). If the masks come from an "
                f"action_masks() method, wrappers.actions.ActionMaskInfo(env{', joint=False' * (not self.joint_mask)}) "
                "puts them in info."
            )
        mask = checked_mask(self.actions, mask, joint=self.joint_mask) if self.masked else None
        if not np.isfinite(vector := self.flatten(observation, mask, bounds)).all():
            raise UsageError(
                f"The observation {observation!r:.200} holds a NaN or infinite value, and no action follows from that. "
                "Replace such readings before calling the policy."
            )
        return vector, bounds


def _with_fractions(name: str, space: spaces.Space) -> spaces.Space:
    """An array of integers, declared as one of floats."""
    if isinstance(space, spaces.Box | spaces.MultiBinary) and not np.issubdtype(space.dtype, np.floating):
        return spaces.Box(-np.inf, np.inf, space.shape)
    return space


def _require_whole_pixels(observation: Any) -> None:
    for leaf in optree.tree_leaves(observation):
        if isinstance(leaf, np.ndarray) and leaf.itemsize > 1 and ((leaf % 1 != 0) | (leaf < 0) | (leaf > 255)).any():
            raise UsageError(
                "The observation is declared as an image of bytes, but holds fractions or other values that no byte "
                "can. Give whole numbers from 0 to 255, or declare a Box of float32."
            )
