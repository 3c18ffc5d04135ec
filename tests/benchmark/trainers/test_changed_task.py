from algos import ppo
from benchmark.trainers import changed_task


def test_the_second_run_starts_from_the_first(tmp_path, monkeypatch):
    monkeypatch.setitem(changed_task.EARLIER_STEPS, "Moving-v0", 64)
    settings = {"total_timesteps": 32, "eval_episodes": 1, "run_dir": tmp_path}
    summary = changed_task.train(changed_task.Args(env_id="Sliding-v0", **settings))
    assert (summary["init_from_step"], summary["global_step"]) == (64, 32)
    assert ppo.load_policy(tmp_path).make_env().spec.id == "Sliding-v0"  # as scoring it against an expert needs
