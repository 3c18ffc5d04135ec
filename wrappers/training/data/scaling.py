"""Bringing observations to unit scale, with statistics that are saved as part of the network."""

import math
from typing import Literal

import numpy as np
import torch
from torch import nn

from wrappers.envs.task import Task
from wrappers.training.accelerate.graphed import record_again
from wrappers.training.data.rewards import RECENT

ObservationScaling = Literal["robust", "standardise", "bounds", "none"]

_LIMIT, _ROBUST_LIMIT = 10.0, 3.0  # in deviations; beyond them, the scale is logarithmic
_WIDE = 100  # a reading spans orders of magnitude if its ninth decile is this many times its first


class _Sample(nn.Module):
    """A reservoir sample that takes new rows more readily than Vitter's, so most are recent. It stays on the host."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.capacity = int(np.clip(2**19 // max(size, 1), 256, 2048))
        self._rows, self.seen = np.zeros((self.capacity + 1, size), np.float32), 0  # the last takes what is not kept
        self._random, self._places = np.random.default_rng(0), np.zeros(0, int)

    @property
    def rows(self) -> np.ndarray:
        return self._rows[:-1]

    def add(self, batch: np.ndarray) -> bool:
        """Returns whether the rows seen have grown by a tenth since it last said so."""
        if len(self._places) < len(batch):  # drawn well ahead, which is quicker than at every step
            numbers = self.seen + len(self._places) + np.arange(len(batch) + 4096)
            drawn = self._random.random(len(numbers)) * (self.capacity + RECENT * (numbers - self.capacity))
            places = np.where(numbers < self.capacity, numbers, drawn)
            self._places = np.append(self._places, places.astype(int).clip(max=self.capacity))
        self._rows[self._places[: len(batch)]], self._places = batch, self._places[len(batch) :]
        before, self.seen = self.seen, self.seen + len(batch)
        return not before or int(math.log(self.seen, 1.1)) > int(math.log(before, 1.1))

    def get_extra_state(self) -> torch.Tensor:
        return torch.from_numpy(np.append(self.rows[: self.seen], self.seen))

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.seen, rows = int(state[-1]), state[:-1].numpy()
        self.rows.flat[: len(rows)], self._random = rows, np.random.default_rng(self.seen)
        self._places = self._places[:0]


def _decile(magnitudes: np.ndarray, which: int) -> np.ndarray:
    """Of the non-zero entries of each column, or 0 if it has none."""
    ordered, count = np.sort(magnitudes, axis=0), np.count_nonzero(magnitudes, axis=0)
    return ordered[len(ordered) - count + (count - 1) * which // 10, np.arange(len(count))]


class Scaler(nn.Module):
    """Maps x to (x − centre) / spread. It starts as the identity; `fit_bounds` or `update` sets it.

    After `update`, what lies d beyond ±limit goes to ±(limit + 2 log(1 + d / tail)), so no two values become the same.
    If `robust`, the statistics are of recent rows, and wild values do not count in them. With `compress` too, a column
    of one sign that spans orders of magnitude is first put on a logarithmic scale. A robust `update` works on the
    host, so keep it out of `graphed`. It does nothing once the scaler is `frozen`. The last `fixed` columns keep the
    scale that they have.

    >>> scaler = Scaler(1)
    >>> scaler.update(torch.tensor([[990.0], [1010.0]]))
    >>> scaler(torch.tensor([[1020.0]]))
    tensor([[2.]])
    """

    def __init__(self, size: int, robust: bool = False, compress: bool = False, fixed: int = 0) -> None:
        super().__init__()
        self._free = nn.Buffer(torch.arange(size) < size - fixed, persistent=False)
        self.centre = nn.Buffer(torch.zeros(size))
        self.spread = nn.Buffer(torch.ones(size))
        self.limit = nn.Buffer(torch.tensor(torch.inf))
        self.tail = nn.Buffer(torch.full((size,), 2.0))
        self.frozen = False
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.squares = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.sample, self._compress, self._any_wide = _Sample(size) if robust else None, compress, False
        self.knee = nn.Buffer(torch.zeros(size), persistent=compress)  # where a wide column turns logarithmic, else 0
        self.register_load_state_dict_post_hook(Scaler._note_wide)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._any_wide:
            x = torch.where(self.knee > 0, (x / self.knee).asinh(), x)
        x = ((x - self.centre) / self.spread).clamp_(-1e30, 1e30)
        inner = x.clamp(-self.limit, self.limit)
        beyond = x - inner
        return inner.addcmul(beyond.sign(), (beyond.abs() / self.tail).clamp_max(1e6).log1p(), value=2)

    def fit_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        """Map [low, high] to [−1, 1]. Entries without a real range are left as they are."""
        # Many environments write float32's largest number to mean "unbounded".
        bounded = (low < high) & (np.maximum(-low, high) < 1e30) & self._free.cpu().numpy()
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.centre.copy_(torch.from_numpy((high + low) / 2))
        self.spread.copy_(torch.from_numpy((high - low) / 2))

    def update(self, batch: torch.Tensor) -> None:
        """Standardise by what has been seen, this batch [N, size] included."""
        if self.sample is not None:
            self._update_sample(self.sample, batch.cpu().numpy())
            return
        batch = batch.double()
        before = batch - self.mean
        self.count.add_(len(batch))
        self.mean.add_(before.sum(0) / self.count)
        self.squares.add_((before * (batch - self.mean)).sum(0))  # Welford's update, a batch at a time
        self._standardise(_LIMIT)

    def recentre_constants(self, batch: torch.Tensor) -> None:
        """Have columns that never varied scale to 0 again, if they are another constant in this batch [N, size].

        A network has only seen 0 there, so its weights for such an input are still the random ones it began with.
        """
        was_constant = (self.squares / self.count).clamp(min=0).sqrt() <= 1e-7 * self.mean.abs()  # none, before a count
        moved = self._free & was_constant & (batch == batch[0]).all(dim=0)
        self.mean[moved], self.centre[moved] = batch[0, moved].double(), batch[0, moved].float()
        if self.sample:
            self.sample.rows[:, moved.cpu().numpy()] = batch[0, moved].cpu().numpy()

    def _update_sample(self, sample: _Sample, batch: np.ndarray) -> None:
        is_early = sample.seen < sample.capacity  # later, a network would have to learn a changed column anew
        if self.frozen or not sample.add(batch):
            return
        rows = sample.rows[: sample.seen].astype(float)
        if self._compress and is_early:
            small, large = (_decile(np.abs(rows), which) for which in (1, 9))
            one_sign = np.minimum((rows < 0).mean(axis=0), (rows > 0).mean(axis=0)) < 0.02
            is_wide = one_sign & (large > _WIDE * small) & ((rows != 0).mean(axis=0) > 0.75)
            self.knee.copy_(torch.from_numpy(np.maximum(small, 1e-12 * large) * is_wide))
            self._note_wide()
        knee = self.knee.cpu().numpy()
        rows[:, knee > 0] = np.arcsinh(rows[:, knee > 0] / knee[knee > 0])
        median = np.median(rows, axis=0)
        reach = 4 * _decile(np.abs(rows - median), 9)
        tame = torch.from_numpy(rows.clip(median - reach, median + reach))
        self.count.fill_(sample.seen)
        self.mean.copy_(tame.mean(dim=0))
        self.squares.copy_(tame.var(dim=0, correction=0) * sample.seen)
        self._standardise(_ROBUST_LIMIT)
        # Rare levels that recur, such as an alarm's, would all be squeezed together by a short tail.
        far = np.quantile(np.abs(rows - median), 0.998, axis=0, method="lower")
        self.tail.copy_(torch.from_numpy(far / 4)).div_(self.spread).clamp_(min=2)

    def _note_wide(self, *_: object) -> None:
        if self._any_wide != bool(self.knee.any()):
            self._any_wide = not self._any_wide
            record_again()

    def _standardise(self, limit: float) -> None:
        deviation = (self.squares.clamp(min=0) / self.count).sqrt()
        varies = deviation > 1e-7 * self.mean.abs()  # less than float32 can resolve is a constant
        self.centre.copy_(torch.where(self._free, self.mean, self.centre))
        self.spread.copy_(torch.where(self._free & varies, deviation, self.spread))
        self.limit.fill_(limit)


class ObservationScaler(Scaler):
    """Scales a task's readings as `--observation-scaling` says. It leaves pixels and any action mask as they are."""

    def __init__(self, task: Task, mode: ObservationScaling) -> None:
        robust = mode == "robust" and task.vector_size > 0
        super().__init__(task.vector_size, robust, compress=robust, fixed=task.masked * sum(task.choice_sizes))
        self._task, self.mode = task, mode if task.vector_size else "none"
        self.columns = slice(task.num_pixels, task.state_size)  # of an observation
        if self.mode == "bounds":
            self.fit_bounds(*task.vector_bounds())

    def state(self, observation: torch.Tensor) -> torch.Tensor:
        """Whole observations [..., S] with their readings scaled. `Task.split` and `Task.allowed` still apply."""
        if self.mode == "none":
            return observation
        if self._task.vector_size == self._task.observation_size:
            return self(observation)
        before, vector, after = observation.tensor_split([self.columns.start, self.columns.stop], dim=-1)
        return torch.cat([before, self(vector), after], dim=-1)

    def split(self, observation: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
        """As `Task.split`: the images, and the other readings, here scaled."""
        images, vector = self._task.split(observation)
        return images, vector if self.mode == "none" else self(vector)

    def observe(self, observation: torch.Tensor | np.ndarray) -> None:
        """Follow whole observations [N, S], if the mode is to standardise them."""
        if self.mode == "robust" and (sample := self.sample) is not None:
            rows = observation if isinstance(observation, np.ndarray) else observation.cpu().numpy()
            self._update_sample(sample, rows[:, self.columns])
        elif self.mode == "standardise":
            self.update(torch.as_tensor(observation[:, self.columns]).to(self.mean.device))
