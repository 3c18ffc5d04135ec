"""Training steps a second, plain and with --no-compile, beside Stable-Baselines3 and SBX at equal settings.

    python -m benchmark.speed peer_speed

The peers get each case's network sizes, batches, copies of the environment and update schedule, and every side must
take as many gradient steps. Work that only we do, such as scaling observations and logging, stays on. The clock is CPU
time on one thread, after a warm-up that holds any compilation. The sides take turns, and each figure is the median of
its turns. SBX is measured if `sbx-rl` is installed.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import io
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmark.speed.timing import train_quietly
from wrappers.envs import make_env
from wrappers.training import Run
from wrappers.training.accelerate.compiler.toolchain import CompilerError, Toolchain


class Case(NamedTuple):
    script: str
    env_id: str
    label: str
    steps: int  # of the warm-up, and again of each turn: a whole number of rollouts or rounds
    changes: Mapping[str, Any] = MappingProxyType({})  # to the general preset

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"algos.{self.script}")

    @property
    def cells(self) -> str:
        return f"| `{self.script}.py` | {self.env_id.rpartition(':')[2]} | {self.label} |"

    def settings(self, total_timesteps: int) -> dict[str, Any]:
        """Those of a full run's middle: what the preset derives from its budget stays, and there is no random start."""
        args = self.module.Args(env_id=self.env_id, **{"preset": "general", **self.changes})
        middle = {"learning_starts": 0, "start_e": getattr(args, "end_e", None)}
        settings = {each.name: middle.get(each.name, getattr(args, each.name)) for each in dataclasses.fields(args)}
        del settings["run_dir"]
        return settings | {"total_timesteps": total_timesteps}


# The published algorithms, which are the peers' too, with networks of 2 × 64.
PLAIN = {"preset": "paper", "hidden_size": 64, "observation_scaling": "none", "scale_rewards": False}
SMALL_PPO = PLAIN | {"num_envs": 4, "num_steps": 1024, "update_epochs": 2, "num_minibatches": 16}
SMALL_PPO |= {"preset": "general", "target_entropy": 0.0, "max_grad_norm": 0.5}
SMALL_DQN = PLAIN | {"num_envs": 1, "batch_size": 100, "train_frequency": 1, "gradient_steps": 1}
SMALL_DQN |= {"target_network_frequency": 500}
SMALL_TD3 = PLAIN | {"num_envs": 1, "batch_size": 100, "train_frequency": 1, "second_hidden_size": None}
SMALL_SAC = {"hidden_size": 64, "num_envs": 1, "batch_size": 100, "train_frequency": 1}
WIDE = SMALL_TD3 | {"batch_size": 256, "hidden_size": 256}
CASES = [
    Case("ppo", "Pendulum-v1", "small", 8192, SMALL_PPO),
    Case("ddpg", "Pendulum-v1", "small", 512, SMALL_TD3),
    Case("sac", "Pendulum-v1", "small", 256, SMALL_SAC),
    Case("dqn", "CartPole-v1", "small", 1024, SMALL_DQN),
    Case("ppo", "Pendulum-v1", "general", 8192),
    Case("ddpg", "Pendulum-v1", "general", 4096),
    Case("sac", "Pendulum-v1", "general", 1024),
    Case("dqn", "CartPole-v1", "general", 4096),
    Case("ppo", "benchmark.many_choices:Cells-v0", "general", 4096),
    Case("ddpg", "Pendulum-v1", "wide", 128, WIDE),
]

Turn = Callable[[], tuple[float, int]]  # gives CPU seconds and gradient steps


@dataclass
class Args:
    turns: int = 5
    """Runs behind each figure."""
    only: str = ""
    """Only the cases whose script, task or settings contain this, as the table names them."""


def make_peer(args: Any, device: str = "cpu", library: str = "stable_baselines3") -> Any:
    with contextlib.redirect_stderr(io.StringIO()):  # it loads any old Gym, which prints a notice
        from stable_baselines3.common.env_util import make_vec_env

        peers = importlib.import_module(library)

    envs = make_vec_env(lambda: make_env(args.env_id), args.num_envs, seed=0)
    shared = {"policy": "MlpPolicy", "env": envs, "device": device, "learning_rate": args.learning_rate}
    if args.algorithm == "ppo":
        return peers.PPO(
            n_steps=args.num_steps,
            batch_size=args.num_envs * args.num_steps // args.num_minibatches,
            n_epochs=args.update_epochs,
            policy_kwargs={"net_arch": [args.hidden_size] * 2},
            **shared,
        )
    vector_steps = max(args.train_frequency // args.num_envs, 1)  # its unit of train_freq
    shared |= {name: getattr(args, name) for name in ("batch_size", "buffer_size", "learning_starts")}
    n_steps = getattr(args, "n_step", None) or (3 if args.algorithm == "dqn" else 1)  # ours, where no reward is late
    shared |= {"train_freq": vector_steps, "n_steps": n_steps}
    shared["gradient_steps"] = args.gradient_steps * vector_steps * args.num_envs // args.train_frequency
    if args.algorithm == "dqn":
        return peers.DQN(
            target_update_interval=args.target_network_frequency,
            exploration_fraction=args.exploration_fraction,
            exploration_initial_eps=args.start_e,
            exploration_final_eps=args.end_e,
            policy_kwargs={"net_arch": [args.hidden_size] * args.hidden_layers},
            **shared,
        )
    if args.algorithm == "sac":  # our actor has half the critics' width
        sizes = {"pi": [args.hidden_size // 2] * 2, "qf": [args.hidden_size] * 2}
        return peers.SAC(policy_kwargs={"net_arch": sizes}, **shared)
    layers = [args.hidden_size, args.second_hidden_size or args.hidden_size]
    return peers.TD3(policy_delay=args.policy_frequency, policy_kwargs={"net_arch": layers}, **shared)


def our_turns(case: Case, **changes: Any) -> Turn:
    """Each is a new run, whose second half is timed."""

    def turn() -> tuple[float, int]:
        marks: dict[int, tuple[float, int]] = {}

        def running(run: Run, usual: Callable[[Run], bool] = Run.running) -> bool:
            if run.global_step % case.steps == 0:
                marks[run.global_step // case.steps] = time.process_time(), run.updates
            return usual(run)

        with mock.patch.object(Run, "running", running):
            train_quietly(case.module, **case.settings(2 * case.steps) | {"cuda": False} | changes)
        return marks[2][0] - marks[1][0], marks[2][1] - marks[1][1]

    return turn


def peer_turns(case: Case, library: str) -> Turn:
    """All go on with one agent, which SBX would otherwise compile anew. The first is its warm-up."""
    args = case.module.Args(**case.settings(case.steps))
    peer = make_peer(args, library=library)
    per_count = peer.n_steps * peer.n_envs // peer.batch_size if case.script == "ppo" else 1  # its PPO counts epochs

    def turn() -> tuple[float, int]:
        began, count = time.process_time(), peer._n_updates
        peer.learn(case.steps, reset_num_timesteps=False)
        return time.process_time() - began, (peer._n_updates - count) * per_count

    return turn


def environment_turns(case: Case) -> Callable[[], float]:
    """The CPU seconds of as many steps of one bare copy, with actions drawn beforehand. No trainer can take less."""
    env = make_env(case.env_id)
    actions = [env.action_space.sample() for _ in range(case.steps)]

    def turn() -> float:
        env.reset()
        began = time.process_time()
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        return time.process_time() - began

    return turn


def measure(case: Case, turns: int, libraries: list[str]) -> dict[str, float]:
    """Each side's steps a second, a turn's gradient steps as `updates`, and what each peer's warm-up adds."""
    sides = {"eager": our_turns(case, compile=False), "plain": our_turns(case)}
    sides |= {library: peer_turns(case, library) for library in libraries}
    warm_ups, environment = {library: sides[library]()[0] for library in libraries}, environment_turns(case)
    seconds: dict[str, list[float]] = {name: [] for name in (*sides, "environment")}
    counts = set()
    for _ in range(turns):
        seconds["environment"].append(environment())
        for name, turn in sides.items():
            spent, updates = turn()
            seconds[name].append(spent)
            counts.add(updates)
    if len(counts) > 1:
        raise RuntimeError(f"The sides took different numbers of gradient steps: {sorted(counts)}.")
    usual = {name: statistics.median(each) for name, each in seconds.items()}
    added = {f"{library} warm-up": first - usual[library] for library, first in warm_ups.items()}
    return {name: case.steps / each for name, each in usual.items()} | added | {"updates": counts.pop()}


def table_row(case: Case, found: dict[str, float]) -> str:
    eager, plain, sb3, sbx = found["eager"], found["plain"], found["stable_baselines3"], found.get("sbx")
    cells = [f"{speed:,.0f}" if speed else "" for speed in (plain, eager, sb3, sbx, found["environment"])]
    cells += [f"{eager / sb3:.1f}", f"{plain / sb3:.1f}"]
    cells += [f"{plain / sbx:.1f}", f"{found['sbx warm-up']:.1f}"] if sbx else ["", ""]
    return f"{case.cells} {' | '.join(cells)} |"


def require_compiler() -> None:
    """Or a column would call an eager run compiled."""
    try:
        Toolchain()
    except CompilerError as error:
        sys.exit(f"This needs a C++ compiler ({error}). Install GCC or Clang, or set CXX.")


def main(args: Args) -> None:
    cases = [case for case in CASES if args.only in case.cells]
    if args.turns < 1 or not cases:
        sys.exit("Give --turns of at least 1, and an --only that some case has, such as ppo or general.")
    require_compiler()
    torch.set_num_threads(1)
    # Each of JAX's other threads would add to its CPU time.
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false", "NPROC": "1"}
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    libraries = ["stable_baselines3", *(["sbx"] if importlib.util.find_spec("sbx") else [])]
    columns = "Plain | Eager | SB3 | SBX | Environment alone | Eager / SB3 | Plain / SB3 | Plain / SBX"
    print(f"| Script | Task | Settings | {columns} | SBX compiles, s |\n{'|---' * 3}{'|--:' * 9}|")
    for case in cases:
        print(table_row(case, measure(case, args.turns, libraries)), flush=True)
