"""What the shared tests try on ppo_units.py alone. tests/algos/support.py says what each table is."""

TAKES = ("units",)
VARIANTS = {"masks and ownership": {"env_kwargs": {"masks": "info"}, "ownership": {"on[i]": {"1": ["power[i]"]}}}}
REFUSALS = [
    ({"num_envs": 4, "num_steps": 8, "num_minibatches": 33}, "A rollout of 32 steps cannot fill 33 minibatches"),
    ({"num_steps": 10**9}, "GiB.*Raise --num-minibatches"),
]

SHORT = {"total_timesteps": 2048, "num_steps": 2, "num_minibatches": 1}
