"""Every upgrade of stored runs: their settings, their checkpoints, and each part's state.

Format 1 had reward statistics of each script's own, and padded logits. Format 2 had scalers that clipped, 65 atoms in
SAC, and three agents in hyar.py. What the data holds decides, and not its version number: `config.json` has none, and
a user's copy of an older script writes today's number over its own settings and shapes.
"""

import copy
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from wrappers.envs.task import Task
from wrappers.training.data.rewards import RewardScaler
from wrappers.training.data.scaling import ObservationScaler, Scaler

FORMAT_VERSION = 3


# What runs did before a setting existed: in every script, and by algorithm.
_BEFORE_IN_ALL: dict[str, Any] = {"env_wrappers": [], "parameter_bounds": None, "init_from": None, "teacher": None}
# fmt: off
_BEFORE: dict[str, dict[str, Any]] = {
    "ddpg": {"fade_penalties": False},
    "dqn": {"fade_penalties": False, "scale_rewards": False},
    "hyar": {
        "fade_penalties": False, "layer_norm": False, "codes_by_row": False, "anneal_exploration": False,
        "code_by_state": True, "latent_stretch": 1.0,
    },
    "iqn": {"fade_penalties": False, "scale_rewards": False},
    "mpc": {"fade_penalties": False, "terminal_value": False, "recall": False, "curiosity": 0.0},
    "option_critic": {"advantage_memory": 1},
    "pdqn": {"fade_penalties": False},
    "ppo": {
        "fade_penalties": False, "scale_by_return": True, "mixture_tilt": False, "target_entropy": 0.0,
        "greedy_share": 0.0, "advantage_memory": 1,
    },
    "ppo_units": {"turns": 1, "target_entropy": 0.0},
    "reinforce": {"advantage_memory": 1},
}
# Settings that hyar.py had up to format 2. These shaped training only, so a policy acts the same without them.
_HYAR_TRAINING = {
    "noise_clip", "target_action_min", "target_action_max", "invert_gradients", "max_grad_norm", "noise_decay_episodes",
    "noise_ladder", "linear_dynamics", "pretrain_episodes", "latent_select_batch_size", "relabel_threshold",
    "relabel_raw_latent", "vae_start_episode", "vae_frequency", "vae_step_frequency", "vae_updates", "vae_batch_size",
    "vae_learning_rate", "vae_warm_up_share",
}
# The same for the other scripts.
_TRAINING = {
    "dqn": {"action_gap"},
    "iqn": {"reset_memory"},
    "option_critic": {
        "actor_batch_size", "actor_loss_reduction", "termination_batch_size", "termination_loss_reduction",
    },
    "ppo": {"scale_by_return", "joint_ratio", "clip_vloss", "anneal_entropy", "mixture_tilt"},  # see _with_zero_tilt
}
# fmt: on
_HYAR_POINTS = 256  # that a trained policy searched


def upgraded_settings(stored: dict[str, Any], known: Collection[str] = ()) -> dict[str, Any]:
    """A run's settings, with its `algorithm`, as a script with the `known` settings should read them.

    The `algorithm` that comes back is the script that opens the run today.
    """
    before = _BEFORE_IN_ALL | _BEFORE.get(stored["algorithm"], {})
    if _has_three_agents(stored, known):
        stored = _one_agent_settings(_BEFORE["hyar"] | stored)
    gone = _TRAINING.get(stored["algorithm"], set()).difference(known)  # a copy of the older script still has them
    if "joint_ratio" in gone and stored.get("preset") == "paper":  # PPO's, whose numbers are all among the settings
        stored = stored | {"preset": "general"}
    stored = {name: value for name, value in stored.items() if name not in gone}
    if isinstance(stored.get("baseline"), bool) and "subtract_value" in known:  # Option-Critic's, and not a rule
        stored = {"subtract_value" if name == "baseline" else name: value for name, value in stored.items()}
    return {name: copy.copy(value) for name, value in before.items() if name in known} | stored


def upgraded_checkpoint(checkpoint: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The same for a whole checkpoint. `upgraded_part` does what depends on the script's own networks."""
    stored = checkpoint["settings"] | {"algorithm": checkpoint["algorithm"]}
    settings, parts = upgraded_settings(stored, known), checkpoint["parts"]
    algorithm = settings.pop("algorithm")
    history = {"same_episodes": False} | checkpoint["progress"].get("history", {})  # which followed from the step
    checkpoint = checkpoint | {"progress": checkpoint["progress"] | {"history": history}}
    if _has_three_agents(stored, known):
        parts = parts | {"learner": {key: value for key, value in parts["learner"].items() if key != "dynamics_error"}}
        if algorithm == "hyar_search":
            parts = _with_search_points(parts, settings["search_points"])
        elif not stored.get("codes_by_row"):
            parts = _with_zero_slopes(parts)
    if "joint_ratio" in stored.keys() - settings.keys() and not stored.get("mixture_tilt"):
        parts = _with_zero_tilt(parts, checkpoint["task"].get("joint", True))
    if algorithm in ("ppo", "reinforce") and checkpoint["task"]["masked"]:
        parts = _with_unscaled_mask(parts, sum(Task.from_data(checkpoint["task"]).choice_sizes))
    if algorithm == "ppo_units" and "turns" in known and "turns" not in stored:
        parts = _as_table(parts)
    return checkpoint | {"algorithm": algorithm, "settings": settings, "parts": parts}


def _as_table(parts: dict[str, Any]) -> dict[str, Any]:
    """The network of ppo_units.py is the table's with no things and one turn. Its layers had other names."""
    names = {"log_std": "head.log_std", "actor.rounds.2": "last_round", "actor.output": "head.layer"}
    names |= {"critic.output": "value_layer"}
    start = re.compile("|".join(map(re.escape, names)))
    agent = {start.sub(lambda old: names[old[0]], key): value for key, value in parts["agent"].items()}
    # The log deviation was the first weight, and now follows the 17 of the actor's input and rounds.
    order = {0: 17} | {index: index - 1 for index in range(1, 18)}
    moments = {order.get(index, index): each for index, each in parts["optimiser"]["state"].items()}
    return parts | {"agent": agent, "optimiser": parts["optimiser"] | {"state": moments}}


def _has_three_agents(stored: dict[str, Any], known: Collection[str]) -> bool:
    """Whether the hyar.py of format 1 or 2 wrote these settings, and the reader is not a copy of that script."""
    return stored["algorithm"] == "hyar" and "vae_step_frequency" in stored and "vae_step_frequency" not in known


def _one_agent_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A run goes to hyar_search.py if it searched, or had one u for all rows and critics that only that script has."""
    settings = {name: value for name, value in stored.items() if name not in _HYAR_TRAINING}
    settings["pretrain_learning_rate"] = stored.get("pretrain_learning_rate") or stored.get("vae_learning_rate")
    if stored.get("preset") == "paper":  # its numbers are all among the settings
        settings["preset"] = "general"
    by_row, taken = settings.pop("codes_by_row"), settings.pop("search_taken", 0)
    searched, waves, bounded = (stored.get(name) for name in ("search_actions", "latent_waves", "value_max"))
    if searched or (not by_row and (waves or bounded)):
        points = _HYAR_POINTS + (min(stored["batch_size"], _HYAR_POINTS) if taken else 0)
        return settings | {"algorithm": "hyar_search", "search_points": points if searched else 0}
    gone = {"search_actions", "search_temperature", "value_max"}
    if not waves:  # no script has them with a u for each row, so there the setting stays, and is refused
        gone.add("latent_waves")
    if bounded:  # which took the place of scaling
        settings["scale_rewards"] = False
    return {name: value for name, value in settings.items() if name not in gone}


def _with_zero_slopes(parts: dict[str, Any]) -> dict[str, Any]:
    """An actor with one u for all rows is one whose map from a row to its u has no slope."""
    slopes = parts["agent"]["representation.table"].shape[1] * len(parts["agent"]["latent_half"])

    def padded(state: dict[str, Any], *prefixes: str) -> dict[str, Any]:
        return {
            key: torch.cat([value, value.new_zeros(slopes, *value.shape[1:])]) if key.startswith(prefixes) else value
            for key, value in state.items()
        }

    optimiser = parts["actor_optimiser"]  # the last layer's weight and bias are its parameters 4 and 5
    moments = {index: padded(each, "exp_avg") if index >= 4 else each for index, each in optimiser["state"].items()}
    return parts | {
        "agent": padded(parts["agent"], "actor.4."),
        "learner": padded(parts["learner"], "agent.actor.4.", "actor_target.4."),
        "actor_optimiser": optimiser | {"state": moments},
    }


def _with_search_points(parts: dict[str, Any], count: int) -> dict[str, Any]:
    """A policy searched fixed Sobol points, and any actions that it had saved. Now it saves them all, as points."""
    agent = parts["agent"]
    points = torch.quasirandom.SobolEngine(1 + len(agent["latent_half"])).draw(_HYAR_POINTS)
    if "taken_u" in agent:
        shares = (agent["taken_choice"][:, None] + 0.5) / len(agent["representation.table"])
        points = torch.cat([points, torch.cat([shares, (agent["taken_u"] + 1) / 2], dim=1)])

    def replaced(state: dict[str, Any], prefix: str) -> dict[str, Any]:
        kept = {key: value for key, value in state.items() if not key.startswith(f"{prefix}taken_")}
        return kept | {f"{prefix}points": points[:count]}

    return parts | {"agent": replaced(agent, ""), "learner": replaced(parts["learner"], "agent.")}


def _with_zero_tilt(parts: dict[str, Any], joint: bool) -> dict[str, Any]:
    """A mixture of PPO's without a tilt is one whose last two outputs for each parameter are 0."""
    agent, optimiser = dict(parts["agent"]), parts["optimiser"]
    count = next((value.shape[1] for key, value in agent.items() if key.endswith("log_std")), 1)
    if count == 1:
        return parts

    def padded(value: torch.Tensor, axis: int) -> torch.Tensor:
        outputs = value.movedim(axis, -1).unflatten(-1, (-1, 2 * count))
        return nn.functional.pad(outputs, (0, 2)).flatten(-2).movedim(-1, axis).contiguous()

    axes = {"owned.weight": 1, "owned.bias": 1, "shared.layer.weight": 0, "shared.layer.bias": 0}
    axes |= {"shared.shift": 1} if joint else {}  # which else shifts the features
    moments = dict(optimiser["state"])
    for index, key in enumerate([key for key in agent if not key.startswith("scale.")]):
        if (axis := axes.get(key.removeprefix("parameter_head."))) is not None:
            agent[key] = padded(agent[key], axis)
            if index in moments:
                moments[index] = {name: padded(x, axis) if x.ndim else x for name, x in moments[index].items()}
    return parts | {"agent": agent, "optimiser": optimiser | {"state": moments}}


def _with_unscaled_mask(parts: dict[str, Any], width: int) -> dict[str, Any]:
    """Scalers once scaled a mask too, and PPO and REINFORCE put it back. Other scripts' stored scalers still do."""
    agent = dict(parts["agent"])
    for key, fill in ("scale.centre", 0), ("scale.spread", 1):
        if key in agent:
            agent[key] = torch.cat([agent[key][:-width], torch.full((width,), float(fill))])
    return parts | {"agent": agent}


def upgraded_part(state: dict[str, Any], part: Any, task: Task) -> dict[str, Any]:
    """`state`, with what an older format named otherwise, left out or padded."""
    sizes = task.actions.choice_sizes
    if isinstance(part, torch.optim.Optimizer):
        weights = dict(enumerate(each for group in part.param_groups for each in group["params"]))
        moments = {
            index: {
                name: _with_far_atoms(_unpadded(value, weights.get(index), sizes), weights.get(index), 0)
                for name, value in saved.items()
            }
            for index, saved in state["state"].items()
        }
        return state | {"state": moments}
    if state.keys() == {"added", "checksum"}:  # a dataset's `Fingerprint`, of its first rows alone
        return dict(part.state_dict() | state)
    if not isinstance(part, nn.Module):
        return state

    state = copy.copy(state)
    if "log_alpha" in state and not hasattr(part, "returns"):  # SAC's note of its own return and its teacher's
        state.pop("returns", None)
    for name, module in part.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, RewardScaler) and f"{prefix}_extra_state" not in state:
            state |= _former_reward_scale(state, prefix, copy.deepcopy(module)).state_dict(prefix=prefix)
        if isinstance(module, ObservationScaler) and module.mode == "none":  # some scripts then had no scaler
            state |= module.state_dict(prefix=prefix)
        if isinstance(module, Scaler) and f"{prefix}limit" in state:  # an endless tail clips, as formats 1 and 2 did
            state.setdefault(f"{prefix}tail", torch.full_like(module.tail, torch.inf))
        if isinstance(module, Scaler) and module.sample and f"{prefix}count" in state:
            state.setdefault(f"{prefix}sample._extra_state", module.sample.get_extra_state())
    for name, wanted in part.named_parameters():
        if name in state:
            state[name] = _with_far_atoms(_unpadded(state[name], wanted, sizes), wanted, -50 * (wanted.ndim == 1))
    return state


def _former_reward_scale(state: dict[str, Any], prefix: str, scaler: RewardScaler) -> RewardScaler:
    """Take a script's own reward statistics out of `state`. The run goes on at their scale, and is never centred."""
    totals, scale = (
        ("reward_totals", "reward_scale") if "reward_totals" in state else (f"{prefix}totals", f"{prefix}factor")
    )
    if totals in state:
        (magnitude, non_zero, episodes), factor = state.pop(totals).tolist(), state.pop(scale)
    elif size := float(state.pop("reward_size", 0)):  # MDQ's largest magnitude, weighted so that it stays
        magnitude, non_zero, episodes, factor = 1e15 * size, 1e15, 1e15, 1 / size
    else:
        return scaler
    scaler.seen |= {"magnitude": magnitude, "non_zero": non_zero, "episodes": episodes, "earliest_end": 0, "longest": 1}
    scaler.factor.fill_(factor)
    return scaler


def _unpadded(saved: Any, wanted: torch.Tensor | None, sizes: tuple[int, ...]) -> Any:
    """PPO gave every choice as many logits as the largest. Those beyond a choice's own size were never used."""
    if len(set(sizes)) < 2 or wanted is None or not torch.is_tensor(saved):
        return saved
    if (saved.shape[:1], wanted.shape[:1]) != ((len(sizes) * max(sizes),), (sum(sizes),)):
        return saved
    return saved[(torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).flatten()]


def _with_far_atoms(saved: Any, wanted: torch.Tensor | None, fill: float) -> Any:
    """SAC's critics had 65 atoms. The seven more on either side start with no probability."""
    if wanted is None or not torch.is_tensor(saved) or (saved.shape[:1], wanted.shape[:1]) != ((65,), (79,)):
        return saved
    far = saved.new_full((7, *saved.shape[1:]), fill)
    return torch.cat([far, saved, far])
