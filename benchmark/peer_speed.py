"""Training steps a second of dqn.py, ddpg.py and ppo.py, beside Stable-Baselines3 with the same hyperparameters.

    python -m benchmark.peer_speed

Stable-Baselines3 gets each preset's network sizes, batches, copies of the environment and update schedule. The table
shows both sides' gradient steps, which must match. Work that only we do, such as scaling observations and logging,
stays on. The clock is CPU time on one thread; the two take turns, and each figure is the median of its turns.
"""

import contextlib
import io
import statistics
import sys
import time
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import tyro

from algos import ddpg, dqn, ppo
from benchmark.timing import timed, train_quietly
from wrappers.training.console import as_a_program

# Script, env id, preset, and env steps that are a whole number of its rollouts or rounds.
CASES = [
    (dqn, "CartPole-v1", "paper", 1024),
    (dqn, "CartPole-v1", "general", 4096),
    (ddpg, "Pendulum-v1", "paper", 256),
    (ddpg, "Pendulum-v1", "general", 4096),
    (ppo, "CartPole-v1", "paper", 4096),
    (ppo, "Pendulum-v1", "general", 8192),
    (ppo, "benchmark.many_choices:Cells-v0", "general", 4096),
]


@dataclass
class Args:
    turns: int = 3
    """Runs behind each figure."""
    task: str = ""
    """Only the cases whose env id contains this."""


def make_peer(args: Any, device: str = "cpu") -> Any:
    with contextlib.redirect_stderr(io.StringIO()):  # it loads any old Gym, which prints a notice
        import stable_baselines3 as sb3
        from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(args.env_id, args.num_envs, seed=0)
    shared = {"policy": "MlpPolicy", "env": envs, "device": device, "learning_rate": args.learning_rate}
    if args.algorithm == "ppo":
        return sb3.PPO(
            n_steps=args.num_steps,
            batch_size=args.num_envs * args.num_steps // args.num_minibatches,
            n_epochs=args.update_epochs,
            policy_kwargs={"net_arch": [args.hidden_size] * 2},
            **shared,
        )
    vector_steps = max(args.train_frequency // args.num_envs, 1)  # its unit of train_freq
    shared |= {name: getattr(args, name) for name in ("batch_size", "buffer_size", "learning_starts")}
    shared |= {"train_freq": vector_steps, "n_steps": args.n_step}
    shared["gradient_steps"] = args.gradient_steps * vector_steps * args.num_envs // args.train_frequency
    if args.algorithm == "dqn":
        return sb3.DQN(
            target_update_interval=args.target_network_frequency,
            exploration_fraction=args.exploration_fraction,
            exploration_final_eps=args.end_e,
            policy_kwargs={"net_arch": [args.hidden_size] * args.hidden_layers},
            **shared,
        )
    layers = [args.hidden_size, args.second_hidden_size or args.hidden_size]
    return sb3.TD3(policy_delay=args.policy_frequency, policy_kwargs={"net_arch": layers}, **shared)


def one_turn(script: ModuleType, env_id: str, preset: str, steps: int) -> tuple[float, float, int, int]:
    """Our steps a second and the peer's, then our gradient steps and the peer's."""
    settings: dict[str, Any] = {"env_id": env_id, "preset": preset, "total_timesteps": steps}
    if script is not ppo:
        settings["learning_starts"] = 0
    with timed(script, "learn") as ours:
        summary = train_quietly(script, **settings)
    peer = make_peer(script.Args(**settings))
    optimiser = peer.critic.optimizer if script is ddpg else peer.policy.optimizer
    peer_updates: list[None] = []
    optimiser.register_step_post_hook(lambda *_: peer_updates.append(None))
    began = time.process_time()
    peer.learn(steps)
    peer_speed = peer.num_timesteps / (time.process_time() - began)
    return summary["global_step"] / ours[0], peer_speed, summary["updates"], len(peer_updates)


def main(args: Args) -> None:
    if args.turns < 1:
        sys.exit("Give --turns of at least 1.")
    torch.set_num_threads(1)
    print("| Script | Task | Preset | Steps a second | Stable-Baselines3 | Ratio | Gradient steps, ours / its |")
    print("|---|---|---|--:|--:|--:|--:|")
    for script, env_id, preset, steps in (case for case in CASES if args.task in case[1]):
        turns = [one_turn(script, env_id, preset, steps) for _ in range(args.turns)]
        ours, theirs, updates, peer_updates = map(statistics.median_low, zip(*turns, strict=True))
        print(
            f"| `{script.Args.algorithm}.py` | {env_id.rpartition(':')[2]} | `{preset}` | {ours:,.0f} | {theirs:,.0f} "
            f"| {ours / theirs:.1f} | {updates} / {peer_updates} |",
            flush=True,
        )


if __name__ == "__main__":
    with as_a_program():
        main(tyro.cli(Args, description=__doc__))
