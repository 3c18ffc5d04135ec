"""Train PPO on a task, and then go on from that policy on a changed one. It takes the flags of algos/ppo.py.

    python benchmark/trainers/changed_task.py --env-id Sliding-v0 --total-timesteps 333000

The flags are the second run's, which is on Sliding or Inventory. The first has the same seed, the general preset and
the environment's usual arguments, and for Sliding it drives in Moving. The result has its CPU time, but not its steps.
"""

import dataclasses
import tempfile
from typing import Any

from algos import ppo
from wrappers.training import command_line

BEFORE = {"Sliding-v0": "Moving-v0"}
EARLIER_STEPS = {"Moving-v0": 1_000_000, "benchmark.applied:Inventory-v0": 400_000}
PRESETS = {"default": {"*": ppo.WARM_START}}  # the general preset, as --init-from changes it


@dataclasses.dataclass(kw_only=True)
class Args(ppo.Args):
    """Train PPO on a changed task, from a policy for the unchanged one."""

    presets = PRESETS


def train(args: Args) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        same: dict[str, Any] = {"preset": "general", "seed": args.seed, "cuda": args.cuda}
        unscored: dict[str, Any] = {"eval_frequency": 0, "eval_episodes": 1}
        env_id = BEFORE.get(args.env_id, args.env_id)
        ppo.train(ppo.Args(run_dir=folder, env_id=env_id, total_timesteps=EARLIER_STEPS[env_id], **same, **unscored))
        args.init_from = folder
        return ppo.train(args)


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
