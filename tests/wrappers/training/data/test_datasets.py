"""Saved runs and local Minari datasets become replays, or are refused with the cause."""

import json
import sys
from pathlib import Path

import minari
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from minari.data_collector import EpisodeBuffer

from algos import dqn, iqn
from tests.scripts import ROOT
from tests.wrappers.training.data.test_image_store import image_task
from wrappers import UsageError
from wrappers.actions import ActionLayout
from wrappers.training import Replay, Step, Task, load_run
from wrappers.training.data.datasets import Fingerprint, read_dataset
from wrappers.training.formats import upgraded_part

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")  # it asks for an author, a link and more

CPU, NAME = torch.device("cpu"), "mine/counting-v0"
TASK = Task(Box(0, 100, (1,)), ActionLayout(Discrete(3, start=-1)))
MASKED = Task(TASK.observation_space, TASK.actions, masked=True)


@pytest.fixture(autouse=True)
def _local_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr("wrappers.training.run.record.save_curves", lambda folder, title: None)


def episode(start=0, **changes):
    """Two steps that count up from `start`."""
    fields = {"observations": np.float32([[0], [1], [2]]) + start, "actions": np.array([-1, 1]), "rewards": [5.0, 6.0]}
    return EpisodeBuffer(**fields | {"terminations": [False, True], "truncations": [False, False]} | changes)


def record(task, *episodes, **more):
    spaces = {"observation_space": task.observation_space, "action_space": task.actions.space}
    minari.create_dataset_from_buffers(NAME, list(episodes), **spaces, **more)


def read(source, task):
    return next(read_dataset(source, task, CPU).batches(1000))


@pytest.mark.parametrize("source", [NAME, f"minari/{NAME}"], ids=["id", "folder"])
def test_episodes_keep_their_order_and_their_ends(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unended = {"terminations": [False, False]}
    timed = {"infos": {"steps": np.array([0.0, 2.5, 4.0])}, "truncations": [False, True]}
    record(TASK, episode(), episode(10, **unended), episode(20, **unended, **timed))
    data = read(source, TASK)
    assert data.observation[:, 0].tolist() == [0, 1, 10, 11, 20, 21]
    assert torch.equal(data.next_observation, data.observation + 1)
    assert (data.choice.tolist(), data.reward.tolist()) == ([0, 2] * 3, [5, 6] * 3)
    assert (data.terminated.tolist(), data.continues.tolist()) == ([0, 1, 0, 0, 0, 0], [True, False] * 3)
    assert data.duration.tolist() == [1, 1, 1, 1, 2.5, 4]


def test_nested_spaces_are_read_with_the_masks_in_their_observations():
    space = Dict(place=Tuple((Discrete(2), Box(0, 9, (1,)))), action_mask=MultiBinary(2))
    task = Task(space, ActionLayout(Tuple((Discrete(2), Box(0, 10, (1,))))), masked=True)
    seen = {
        "place": (np.array([1, 0, 0]), np.float32([[7], [8], [9]])),
        "action_mask": np.int8([[0, 1], [1, 0], [0, 0]]),
    }
    record(task, episode(observations=seen, actions=(np.array([1, 0]), np.float32([[10], [2.5]]))))
    data = read(NAME, task)
    assert data.observation.tolist() == [[0, 1, 7, 0, 1], [1, 0, 8, 1, 0]]
    assert (data.choice.tolist(), data.parameters.tolist()) == ([1, 0], [[1], [-0.5]])


def test_actions_are_encoded_onto_the_bounds_in_infos_and_the_ranges_are_the_datasets():
    task = Task(TASK.observation_space, ActionLayout(Box(0, 50, (1,))), bounded=True)
    bounds = {"action": (np.array([10, 0, 0]), np.array([20, 8, 0]))}
    record(task, episode(actions=np.float32([[20], [2]]), infos={"action_bounds": bounds}))
    data = read(NAME, task)
    assert (data.observation.tolist(), data.parameters.tolist()) == ([[0, 10, 20], [1, 0, 8]], [[1], [-0.5]])
    assert task.ranges.to_data()["observation"] == [[0], [1], [1], [np.inf]]


def test_masks_come_from_infos():
    record(MASKED, episode(infos={"action_mask": np.int8([[1, 0, 0], [0, 1, 1], [0, 1, 0]])}))
    assert read(NAME, MASKED).next_observation.tolist() == [[1, 0, 1, 1], [2, 0, 1, 0]]


def test_masks_in_infos_may_be_nested_like_the_action_space():
    task = Task(TASK.observation_space, ActionLayout(Dict(b=Discrete(2), a=Discrete(2))), masked=True, joint=False)
    masks = {"a": np.int8([[1, 0], [0, 1], [1, 1]]), "b": np.int8([[0, 1], [1, 1], [1, 1]])}
    record(task, episode(actions={"a": np.array([0, 1]), "b": np.array([1, 0])}, infos={"action_mask": masks}))
    data = read(NAME, task)
    assert (data.observation.tolist(), data.choice.tolist()) == ([[0, 0, 1, 1, 0], [1, 1, 1, 0, 1]], [[1, 0], [0, 1]])


def test_a_blank_parameter_is_refused_only_where_it_is_used():
    space = Dict(on=Discrete(2), flow=Box(0, 10, (1,)))
    record(
        task := Task(TASK.observation_space, ActionLayout(space, {1: ["flow"]})),
        episode(actions={"on": np.array([0, 1]), "flow": np.float32([[np.nan], [10]])}),
    )
    assert read(NAME, task).parameters.tolist() == [[0], [1]]
    with pytest.raises(UsageError, match="action is NaN or infinite"):
        read(NAME, Task(TASK.observation_space, ActionLayout(space, {})))


def test_actions_that_the_agent_could_not_take_are_counted_in_warnings():
    task = Task(TASK.observation_space, ActionLayout(Tuple((Discrete(2), Box(0, 1, (1,))))), masked=True)
    actions = np.array([0, 1]), np.float32([[50], [70]])
    record(task, episode(actions=actions, infos={"action_mask": np.int8([[1, 0]] * 3)}))
    with (
        pytest.warns(UserWarning, match="2 of 2 actions have a parameter outside its bounds"),
        pytest.warns(UserWarning, match="1 of 2 actions are forbidden by their masks"),
    ):
        assert read(NAME, task).parameters.tolist() == [[1], [1]]


def test_readings_in_other_units_are_counted_in_a_warning():
    task = Task(Dict(heat=Box(0, 40, (1,)), open=Discrete(2)), TASK.actions)
    record(task, episode(observations={"heat": np.float32([[40], [68], [20]]), "open": np.array([0, 1, 0])}))
    with pytest.warns(UserWarning, match="1 of 2 steps have a reading outside its bounds"):
        read(NAME, task)


def test_a_fingerprint_sees_a_change_in_the_last_row_and_takes_one_of_the_first_rows_alone():
    def fingerprint(last_reward):
        replay, seen, no, one = Replay(TASK, 260, 1, CPU), np.float32([[0]]), np.array([False]), np.float32([1])
        for reward in [0] * 259 + [last_reward]:
            replay.add(Step(seen, np.array([0]), np.empty((1, 0)), reward * one, seen, no, no, one))
        return Fingerprint(replay)

    saved = fingerprint(0).state_dict()
    format_1 = {name: saved[name] for name in ("added", "checksum")}
    fingerprint(0).load_state_dict(upgraded_part(format_1, fingerprint(0), TASK))
    with pytest.raises(UsageError, match="has changed since"):
        fingerprint(1).load_state_dict(saved)


def test_a_difference_deep_in_a_long_space_is_named():
    def task(last):
        return Task(Dict({f"tank{i}": Box(0, last if i == 9 else 1, (1,)) for i in range(10)}), TASK.actions)

    record(task(1))
    with pytest.raises(UsageError, match=r"observation\['tank9'\] was Box\(0.0, 1.0.*now Box\(0.0, 2.0"):
        read(NAME, task(2))


def test_short_episodes_of_stacked_images_are_all_kept():
    task, frames = image_task(4), np.random.default_rng(0).integers(256, size=(20, 6, 5, 5), dtype=np.uint8)
    stacks = np.stack([frames[:, time : time + 4] for time in range(3)], axis=1)
    record(task, *(episode(observations=each, actions=np.array([0, 1])) for each in stacks))
    data = read(NAME, task)
    np.testing.assert_array_equal(data.observation, stacks[:, :2].reshape(40, -1))
    np.testing.assert_array_equal(data.next_observation, stacks[:, 1:].reshape(40, -1))


@pytest.mark.parametrize(
    ("changes", "task", "message"),
    [
        ({}, Task(Box(0, 100, (2,)), TASK.actions), r"observations Box.*\(1,\).*environment has Box.*\(2,\)"),
        ({}, Task(TASK.observation_space, ActionLayout(Discrete(3))), r"actions Discrete\(3, start=-1\).*--env-id"),
        ({}, MASKED, "each observation needs one"),
        ({"infos": {"action_mask": np.zeros((3, 3), np.int8)}}, MASKED, "allows nothing"),
        ({"actions": np.array([0, 2])}, TASK, "not in Discrete"),
        ({"rewards": [1.0, np.nan]}, TASK, "NaN or infinite"),
        ({"observations": np.float32([[0], [1]])}, TASK, "one observation more"),
        ({"infos": {"steps": np.ones(1)}}, TASK, "one duration for each"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused(changes, task, message):
    record(TASK, episode(**changes))
    with pytest.raises(UsageError, match=message):
        read(NAME, task)


def test_choices_and_readings_of_any_integer_type_are_accepted():
    small = Discrete(3, start=-1, dtype=np.int32)
    task = Task(Dict(gear=small), ActionLayout(Tuple([small])))
    record(task, episode(observations={"gear": np.int32([1, 0, -1])}, actions=(np.int32([-1, 1]),)))
    data = read(NAME, task)
    assert (data.observation.tolist(), data.choice.tolist()) == ([[0, 0, 1], [0, 1, 0]], [0, 2])


@pytest.mark.parametrize("jpeg", [False, True])
def test_a_grid_of_bytes_is_exact_unless_it_was_stored_as_jpeg_which_is_said(jpeg, recwarn):
    task = Task(Box(0, 255, (32, 32), np.uint8), TASK.actions)
    grids = np.random.default_rng(0).integers(4, size=(3, 32, 32), dtype=np.uint8)
    record(task, episode(observations=grids), jpeg_encoding=jpeg)
    assert np.array_equal(read(NAME, task).observation, grids[:2].reshape(2, -1)) != jpeg
    assert any("jpeg_encoding=False" in str(each.message) for each in recwarn) == jpeg


def test_a_dataset_without_spaces_is_read_and_its_environment_is_not_built():
    record(TASK, episode())
    (path,) = Path().rglob("metadata.json")
    metadata = {key: value for key, value in json.loads(path.read_text()).items() if not key.endswith("_space")}
    spec = EnvSpec("Folder-v0", "os:makedirs", kwargs={"name": "called"})
    path.write_text(json.dumps(metadata | {"env_spec": spec.to_json()}))
    assert read(NAME, TASK).reward.tolist() == [5, 6]
    assert not Path("called").exists()


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.replace("\n1,20.1", "\n  \n1,20.1"),
        lambda table: table.replace(",", ";").replace(";1;", ";1.0;"),
    ],
    ids=["a line of spaces", "semicolons and 1.0"],
)
def test_the_manuals_recipe_reads_tables_as_people_save_them(edit):
    recipe = (ROOT / "docs/offline.md").read_text(encoding="utf-8").split("```python")[1].partition("gym.register")[0]
    before, table, after = recipe.split('"""', 2)
    exec(f"{before}{edit(table)!r}{after}", names := {})
    data = read("room/logs-v0", Task(names["Room"].observation_space, ActionLayout(names["Room"].action_space)))
    assert data.observation[:, 0].tolist() == pytest.approx([17.5, 19, 20.1, 22])
    assert data.choice.tolist() == [1, 1, 0, 0]


def test_an_empty_dataset_is_refused():
    record(TASK)
    with pytest.raises(UsageError, match="holds no transitions"):
        read(NAME, TASK)


@pytest.mark.parametrize("file", ["metadata.json", "main_data.hdf5"])
def test_a_damaged_dataset_is_refused(file, tmp_path):
    record(TASK, episode())
    (tmp_path / "minari" / NAME / "data" / file).write_text("half a download")
    with pytest.raises(UsageError, match=f"dataset {NAME}"):
        read(NAME, TASK)


def test_an_unknown_name_and_a_missing_extra_are_explained(monkeypatch):
    with pytest.raises(UsageError, match="neither a run's folder nor a Minari dataset on this machine"):
        read(NAME, TASK)
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(UsageError, match=r'pip install -e ".\[minari\]"'):
        read(NAME, TASK)


@pytest.mark.parametrize(
    ("metadata", "cure"),
    [({"data_format": "arrow"}, r"minari\[arrow\]"), ({"minari_version": "9.0.0"}, "9.0.0.*--upgrade minari")],
)
def test_a_dataset_that_this_minari_cannot_read_names_its_cure(metadata, cure, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    record(TASK, episode())
    (path,) = Path().rglob("metadata.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | metadata))
    with pytest.raises(UsageError, match=cure):
        read(NAME, TASK)


@pytest.fixture
def saved_run(tmp_path):
    """Two copies have taken 5 steps each, in episodes of 3. The replay has kept the last 4 of each."""
    settings = {"num_envs": 2, "total_timesteps": 10, "buffer_size": 8, "eval_episodes": 1, "cuda": False}
    dqn.train(dqn.Args(env_id="tests.algos.iqn.support:Recall-v0", run_dir=tmp_path / "run", **settings))
    return tmp_path / "run", load_run(tmp_path / "run", dqn.Args)[1]


def test_a_runs_replay_comes_back_with_each_copys_steps_in_order(saved_run):
    window, held = read_dataset(*saved_run, CPU).window(torch.tensor([2, 3]), 0, 4)
    assert window.observation.argmax(dim=2).clamp(min=1)[:4].T.tolist() == [[2, 3, 1, 2]] * 2  # either cue counts as 1
    assert window.continues.T.int().tolist() == [[1, 0, 1, 0, 0]] * 2
    assert held.sum(dim=0).tolist() == [4, 4]


def test_a_run_with_other_masks_or_without_a_replay_is_refused(saved_run):
    folder, task = saved_run
    with pytest.raises(UsageError, match="whether there are action masks was False, and is now True"):
        read(folder, Task(task.observation_space, task.actions, masked=True))
    checkpoint = torch.load(folder / "checkpoint.pt")
    del checkpoint["parts"]["replay"]
    torch.save(checkpoint, folder / "checkpoint.pt")
    with pytest.raises(UsageError, match="kept no transitions"):
        read(folder, task)


def test_the_folder_of_a_best_policy_is_refused():
    settings = {"num_envs": 2, "total_timesteps": 10, "eval_frequency": 8, "eval_episodes": 1, "validation_episodes": 1}
    dqn.train(dqn.Args(env_id="tests.algos.iqn.support:Recall-v0", run_dir="run", keep_best=True, **settings))
    with pytest.raises(UsageError, match="Name the run's own folder"):
        read("run/best", load_run("run", dqn.Args)[1])


def test_a_runs_choices_and_masks_are_read_jointly_or_apart_as_the_task_sees_them(saved_run):
    folder = saved_run[0]
    space = Tuple((MultiDiscrete([2, 3]), Box(0, 1, (1,))))
    joint, apart = (
        Task(TASK.observation_space, ActionLayout(space, ownership), masked=True, joint=ownership is None)
        for ownership in (None, {})  # two ways to say that the parameter is shared
    )

    def save(task, vectors, choices):
        replay, vectors, ended = Replay(task, 8, 2, CPU), np.float32(vectors), np.array([True, False])
        rest = np.float32([[0.5], [-1]]), np.float32([3, 4]), vectors[::-1], ended, ended, np.float32([1, 2])
        for _ in range(2):
            replay.add(Step(vectors, np.array(choices), *rest))
        checkpoint = torch.load(folder / "checkpoint.pt") | {"task": task.to_data()}
        torch.save(checkpoint | {"parts": {"replay": replay.state_dict()}}, folder / "checkpoint.pt")
        return [field.tolist() for field in next(replay.batches(8))]

    as_joint = save(joint, [[7, 0, 0, 0, 1, 0, 1], [8, 0, 1, 0, 0, 1, 0]], [5, 1])
    read_apart = [field.tolist() for field in read(folder, apart)]
    assert save(apart, [[7, 0, 1, 1, 0, 1], [8, 1, 1, 0, 1, 0]], [[1, 2], [0, 1]]) == read_apart
    assert [field.tolist() for field in read(folder, joint)] == as_joint

    save(joint, [[7, 1, 0, 0, 0, 0, 1]] * 2, [5, 0])
    with pytest.raises(UsageError, match="forbid combinations of choices"):
        read(folder, apart)


def test_an_offline_run_goes_on_once_its_dataset_has_moved(saved_run):
    settings = {"env_id": "tests.algos.iqn.support:Recall-v0", "batch_size": 4, "eval_episodes": 1, "cuda": False}
    iqn.train(iqn.Args(dataset=saved_run[0], total_timesteps=2, run_dir="offline", **settings))
    saved_run[0].rename("moved")
    assert iqn.train(iqn.Args(resume="offline", dataset="moved", total_timesteps=4))["updates"] == 4
    assert iqn.Args(resume="offline").dataset == "moved"
