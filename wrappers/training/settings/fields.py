"""The settings that every script has, and what a script declares about itself."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

import tyro

from wrappers.training.settings.ranges import Count, Finite, NonNegative, Positive, PositiveCount, Range

# Preset -> env id, a pattern such as "ALE/*", or an id and arguments: 'HardMove-v0 {"n_actuators": 10}' -> settings.
Presets = Mapping[str, Mapping[str, Mapping[str, Any]]]

_JsonObject = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    ),
]
_Episodes = Annotated[int, Range(1, 10**7)]


@dataclasses.dataclass(kw_only=True)
class RunFields:
    """The fields of `RunArgs`, which fills them in."""

    algorithm: ClassVar[str]
    presets: ClassVar[Presets]
    formerly: ClassVar[dict[str, Any]] = {}  # for a user's script: what its runs did before a setting existed
    warm_start: ClassVar[dict[str, Any]] = {}  # other defaults, for --init-from and --teacher
    compile_from: ClassVar[int | None] = None  # the total_timesteps from which compiling pays, and is the default
    takes_images: ClassVar[bool] = False  # whether the script reads `Task.images`, so that pixels can stay bytes
    takes_many_choices: ClassVar[bool] = False  # whether it acts with C independent choices, and not one joint choice
    takes_dependent_choices: ClassVar[bool] = False  # whether it makes them with `task.choose_in_turn`
    takes_any_number_of_units: ClassVar[bool] = False  # whether its weights fit more or fewer of the same `Units`
    takes_things: ClassVar[bool] = False  # whether it also reads the things that units pick among, and common actions
    can_sample_actions: ClassVar[bool] = False  # whether its policy is stochastic, and it obeys `sample_actions`
    takes_limits: ClassVar[bool] = False  # whether it learns from the rewards that `Run.limits` makes
    search_space: ClassVar[dict[str, Any]] = {}  # for `hybridrl tune`: setting -> a list of values, or a range
    why_not_exported: ClassVar[str] = ""  # if `hybridrl export` is to refuse its policies
    fixed_settings: ClassVar[tuple[str, ...]] = ()  # with other values, weights from --init-from would be misread
    uninherited_settings: ClassVar[tuple[str, ...]] = ()  # --init-from does not take these from the old run
    free_settings: ClassVar[tuple[str, ...]] = ()  # --resume and --evaluate may change these

    # Not flags, until a script declares a field of the same name. `Run` then serves it.
    group_size = 1
    teacher = cast("str | None", None)
    reward_min = cast("float | None", None)
    reward_max = cast("float | None", None)

    env_id: str = "Platform-v0"
    """a Gymnasium id, my_module:MyEnv-v0, or a class or factory as my_module:Name or path/to/file.py:Name"""
    env_kwargs: _JsonObject = dataclasses.field(default_factory=dict)
    """the environment's arguments, as n_actuators=8 or '{"n_actuators": 8}'"""
    env_wrappers: list[str] = dataclasses.field(default_factory=list)
    """wrappers for each environment, innermost first, each as module:Name and then any arguments as key=value"""
    parameter_bounds: _JsonObject | None = None
    """bounds for the action's unbounded parameters, as -10 10, or for any by name, as speed=[0,5]"""
    ownership: _JsonObject | None = None
    """which choice owns which parameters, where the action space does not say, such as '{"0": [0], "1": []}'"""
    max_episode_steps: PositiveCount | None = None
    """truncate episodes at this many env steps, in place of the environment's registered limit"""
    max_sequence_length: Annotated[int, Range(1, 2**16)] = 32
    """the most items that a Sequence in an observation may hold; shorter ones are padded to this"""
    preset: str = "default"
    """default: tuned for this env id, or else general; general: for any task; paper (most scripts): as published"""
    settings: str | None = None
    """a JSON file of settings, which win over the preset; flags win over them"""
    seed: Annotated[int, Range(0, 2**32 - 1)] = 1
    """seeds the networks, the exploration and the environments"""
    total_timesteps: PositiveCount = 100_000
    """env steps summed over the parallel environments, warm-up included"""
    limit: _JsonObject = dataclasses.field(default_factory=dict)
    """the most that an episode's total of each key of info may be on average, as cost=5; for PPO and SAC"""
    num_envs: Annotated[int, Range(1, 2**16)] = 16
    """parallel environments"""
    vectorization: Literal["auto", "sync", "async"] = "auto"
    """sync: environments step in turn; async: a process each; auto: our tasks' compiled batch, or workers if slow"""
    num_workers: Annotated[int, Range(1, 512)] | None = None
    """worker processes that share the environments from the start, unless --vectorization is sync"""
    index_kwarg: str | None = None
    """give each open environment its own number as this argument, from 0 or from its value in --env-kwargs"""
    share_envs: bool = False
    """score the policy on the training environments, so that --num-envs are all that is ever open"""
    max_restarts: Count = 0
    """times that an environment which raises, dies or hangs starts again, losing its episode; then the run stops"""
    step_timeout: Positive | None = None
    """seconds after which an environment's step or reset counts as hung; needs --num-workers or async"""
    cuda: bool = True
    """use a GPU if there is one"""
    num_threads: Annotated[int, Range(1, 1024)] = 1
    """torch's CPU threads; small networks are fastest on one"""
    compile: bool = False
    """on a CPU, replay the updates and the policy from C++; the default where the run is long enough to gain"""

    run_dir: str | None = None
    """a new or empty folder for this run; by default a new one under runs/"""
    exp_name: str | None = None
    """stands for the algorithm in the name of a new folder under runs/, which is also the run's name in W&B"""
    resume: str | None = None
    """continue the run in this folder, with its saved settings"""
    evaluate: str | None = None
    """only evaluate the run in this folder, with its saved settings"""
    init_from: str | None = None
    """start a new run from the policy in this folder, and with that run's settings where no others are given"""
    auto_resume: bool = False
    """if --run-dir already holds a run, continue it; a batch job can then repeat one command"""
    trust: bool = False
    """let the saved run call a function, run a file or log to a W&B team that you have never named"""
    log_frequency: PositiveCount = 1000
    """env steps between lines of metrics.jsonl"""
    log_info: list[str] = dataclasses.field(default_factory=list)
    """keys of the environment's info to log, each as its sum, mean and last value over an episode"""
    tensorboard: bool = False
    """also write the metrics as TensorBoard events in the run folder"""
    checkpoint_seconds: NonNegative | None = None
    """seconds of training between checkpoints; by default 10, or 50 times as long as a save takes if that is more"""
    checkpoint_transitions: PositiveCount | None = None
    """leave a large replay out of checkpoints, but for this many of its newest transitions; by default all are saved"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "hybridrl"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases user or team"""
    wandb_group: str | None = None
    """the Weights & Biases group, such as one for all seeds of an experiment"""
    wandb_tags: list[str] = dataclasses.field(default_factory=list)
    """the run's tags in Weights & Biases"""
    wandb_checkpoint: bool = False
    """with --track, upload the final checkpoint as an artifact"""

    eval_episodes: _Episodes = 100
    """fresh episodes that score the final policy"""
    eval_env_kwargs: _JsonObject = dataclasses.field(default_factory=dict)
    """changes to --env-kwargs for validation and the final score, such as year=2024, to hold scenarios out"""
    eval_seed: Annotated[int, Range(0, 2**32 - 1)] | None = None
    """seeds the episodes of validation and the final score, so that several runs can share them; None for --seed"""
    baseline: str | None = None
    """a rule to score beside the policy on the same episodes, as module:function or path/to/file.py:function"""
    eval_frequency: Count = 10_000
    """env steps between validations of the current policy; 0 for none"""
    validation_episodes: _Episodes = 20
    """episodes in each validation"""
    stop_return: Finite | None = None
    """stop once a validation's mean return reaches this; validation then counts as training time"""
    keep_best: bool = False
    """also keep the policy of the best validation, in the run's best/; reported scores stay the final policy's"""
    sample_actions: bool = False
    """score the policy with its actions drawn as in training, and not the likeliest; for stochastic policies"""
    capture_video: bool = False
    """film the final policy, and the 1st, 2nd, 4th, 8th... validation's, into the run's videos/"""

    def derived(self) -> dict[str, Any]:
        """Defaults that follow from other settings, such as the budget. A flag or a preset wins over them."""
        return {}

    def all_derived(self) -> dict[str, Any]:
        """With those that every script has. Compiled loops use one thread, and so could lose to torch's on several."""
        is_long = self.compile_from is not None and self.total_timesteps >= self.compile_from
        return ({"compile": is_long and self.num_threads == 1} if self.compile_from else {}) | self.derived()
