"""The newest part of a replay, for checkpoints that leave out the rest.

Some of it always stays, so that a script never resumes into updates with nothing to sample.
"""

from typing import Any

import torch

from wrappers.training.replay import Replay


def newest_part(replay: Replay, transitions: int) -> dict[str, Any]:
    """The state of a replay that had been given only its newest `transitions`, rounded up to whole vector steps."""
    state, width = replay.state_dict(), replay._num_envs
    kept = -(-transitions // width) * width
    if kept >= len(replay):
        return state
    places = torch.arange(state["added"] - kept, state["added"]) % len(state["rows"])
    state |= {"rows": state["rows"][places], "added": kept}
    if frames := state.get("frames"):  # these are renumbered from the oldest that is still shown
        oldest = frames["oldest"][places[::width] // width]
        first = int(oldest.min())
        state["frames"] = {
            "ring": frames["ring"][torch.arange(first, frames["written"]) % len(frames["ring"])],
            "numbers": frames["numbers"][places] - first,
            "oldest": oldest - first,
            "written": frames["written"] - first,
        }
    return state
