"""Time steps, true transitions from vector environments, and durations. Loads torch only when given a tensor."""

from wrappers.timestep._duration import FloatDuration
from wrappers.timestep._stream import Transition, TransitionStream

__all__ = ["FloatDuration", "Transition", "TransitionStream"]
