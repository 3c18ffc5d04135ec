"""Stored run folders, each with what its policy did when it was stored."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.scripts import ROOT, script, tiny_flags
from wrappers.envs import make_env
from wrappers.training import parse_args
from wrappers.training.checkpoint import FORMAT_VERSION

HERE = Path(__file__).parent
CURRENT = HERE / f"format{FORMAT_VERSION}"
RECORDING = "recording.json"
STEPS = 40


def open_env(folder):
    config = json.loads((folder / "config.json").read_text())
    return make_env(config["env_id"], **config["env_kwargs"])


def act(name, folder, seen):
    """The stored policy's actions in the situations `seen`, as plain data."""
    env = open_env(folder)
    policy, actions = script(name).load_policy(folder), []
    torch.manual_seed(0)  # some policies draw numbers
    for step in seen:
        if step["first"] and hasattr(policy, "reset"):
            policy.reset()
        (observation,) = env.observation_space.from_jsonable(step["observation"])
        action = policy(observation, {"action_mask": np.int8(step["mask"])} if "mask" in step else {})
        assert env.action_space.contains(action)
        actions.append(env.action_space.to_jsonable([action]))
    return actions


def wander(folder):
    """Situations met under random actions, which vary more than those that an untrained policy meets."""
    env, seen, over = open_env(folder), [], True
    env.reset(seed=0)
    env.action_space.seed(0)
    while len(seen) < STEPS:
        if first := over:
            (observation, info), over = env.reset(), False
        else:
            observation, _, terminated, truncated, info = env.step(env.action_space.sample())
            if over := terminated or truncated:
                continue
        mask = {"mask": np.asarray(info["action_mask"]).tolist()} if "action_mask" in info else {}
        seen.append({"first": first, "observation": env.observation_space.to_jsonable([observation]), **mask})
    return seen


def store(name):
    """Train the script's tiny run, and keep its folder without the pictures, which nothing reads."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folder = Path("run")  # relative, so that no setting holds a path of this machine
        script(name).train(parse_args(script(name).Args, [*tiny_flags(name), "--run-dir", str(folder)]))
        seen = wander(folder)
        actions = act(name, folder, seen)
        lines = [json.dumps(step | {"action": action}) for step, action in zip(seen, actions, strict=True)]
        (folder / RECORDING).write_text("[\n" + ",\n".join(lines) + "\n]\n")
        for file in folder.iterdir():
            if any(f"{path}/".encode() in file.read_bytes() for path in (scratch, ROOT, Path.home(), sys.prefix)):
                raise SystemExit(f"{name}'s {file.name} holds a path of this machine, so it was not stored.")
        shutil.copytree(folder, CURRENT / name, ignore=shutil.ignore_patterns("*.png", ".*"))
    return len(set(map(json.dumps, actions)))
