import json

import numpy as np
import pytest

from benchmark import report
from benchmark.suites import catalogue
from benchmark.suites.catalogue import HYBRID_TASKS, Suite, read_suites
from benchmark.suites.results import Result, read_results
from wrappers import UsageError
from wrappers.commands.statistics import gain, interquartile_mean


def result(name, runs, **settings):
    usual = {"global_step": 2e6, "cpu_seconds": 60, "eval_return": 30, "eval_episodes": 2000}
    usual |= {"launch": "first", "processor": "Fast"}
    suite = Suite(*name.split("-", 1), "", range(1, len(runs) + 1))
    runs = [{"seed": seed} | (run if "error" in run else usual | run) for seed, run in enumerate(runs, 1)]
    return {name: Result(suite, settings, runs)}


def test_the_interquartile_mean_drops_a_quarter_from_each_end_of_all_tasks():
    middle, low, high = interquartile_mean(np.array([0.0, 1, 2, 3]), np.array([4.0, 5, 7, 100]))
    assert middle == (2 + 3 + 4 + 5) / 4
    assert low < middle < high


def test_runs_are_resampled_within_their_own_task():
    assert interquartile_mean(np.zeros(4), np.ones(4)) == (0.5, 0.5, 0.5)


def test_a_cell_has_the_score_its_cost_and_any_clipping():
    results = result("ppo-goal", [{"eval_success": 0.8}, {"eval_success": 0.9}], reward_min=0.0)
    assert f"| Goal | **0.78**<br>300k |{' unmeasured |' * 3} **0.85**†<br>2.0M, 60 s, 2 seeds |" in report.tuned(
        results
    )
    assert "| `ppo-goal` | 1 | 0.800, 0.900 | 0.850† |  | 2,000 | 2.0M | 60 s | Fast |" in report.every_seed(results)


def test_the_general_table_has_each_kind_of_score_and_tells_unmeasured_from_not_taken():
    results = result("ppo-general-goal", [{"eval_success": 0.8}] * 5)
    results |= result("ppo-general-mobile-env", [{"eval_return": -1234.0, "random_return": -2000.0}])
    results |= result("sb3_ppo_defaults-general-acrobot", [{"eval_return": -80.0}] * 5)
    rows = report.general(results).splitlines()
    assert "| Goal | HyAR paper: 0.78<br>300k | **0.80**<br>2.0M, 60 s | unmeasured |  |" in rows
    assert "| mobile-env, held out | random play: −2000.0 | **−1,234**<br>2.0M, 60 s, 1 seed |  |  |" in rows
    assert "| Acrobot |  | unmeasured |  | **−80**<br>2.0M, 60 s |" in rows
    assert "incomplete" in report.overall(results)


def test_the_headline_table_has_scores_alone_and_one_row_of_steps():
    results = result("ppo-general-goal", [{"eval_success": 0.8}] * 5)
    results |= result("sac-general-platform", [{"eval_return": 0.5}] * 5)
    rows = report.headline(results).splitlines()
    assert "| Goal | 0.78 | 0.80 |  |  |  |" in rows
    assert rows[-1] == "| Steps | 200k to 1.0M |  |  | 2.0M |  |"


def test_a_failed_run_leaves_no_mean():
    results = result("ppo-goal", [{"eval_success": 0.8}, {"error": "it broke"}])
    assert "1 of 2 failed" in report.tuned(results)
    assert "| `ppo-goal` | 1 | 0.800, failed |  |" in report.every_seed(results)
    assert "| 1 of 2 failed |" in report.tuned(result("hyar-goal", [{"global_step": 10}, {"error": "it broke"}]))


def test_one_seed_a_task_gives_no_interval():
    results = {}
    for score, task in enumerate(HYBRID_TASKS):
        results |= result(f"sb3_ppo-{task}", [{"eval_return": score, "eval_success": score}])
    assert report.overall(results).endswith("| Stable-Baselines3 PPO | 3.500 |")


@pytest.mark.parametrize(("steps", "text"), [(68_800, "68.8k"), (999_400, "999k"), (999_700, "1.0M")])
def test_steps_are_shortened(steps, text):
    assert report.short(steps) == text


@pytest.mark.parametrize(("launch", "ratio"), [("first", "10.0"), ("second", "not from one launch")])
def test_a_race_compares_medians_within_one_launch_and_counts_who_never_arrives(launch, ratio):
    def runs(*seconds, **more):
        return [{"seconds": each + 1, "validation_seconds": 1, "global_step": each, **more} for each in seconds]

    results = result("ppo-platform-race", runs(1, 2, 3), total_timesteps=99)
    results |= result("sb3_ppo-platform-race", runs(10, 20, 99, launch=launch), total_timesteps=99)
    assert f"| 1.0, 2.0, 3.0 | 10.0, 20.0, never | {ratio} |" in report.races(results)


def test_only_runs_within_the_papers_steps_count_at_its_budget():
    def runs(*steps):
        return [{"global_step": each, "eval_success": 0.5} for each in steps]

    results = result("hyar-goal", runs(6e5)) | result("hyar-goal-budget", runs(2e5, 3e5))
    results |= result("hyar-hard-goal", runs(1e5, 4e5)) | result("hyar-move-8", runs(5e5))
    rows = {title: cells[2:4] for title, *cells in (row[2:].split(" | ") for row in report.tuned(results).split("\n"))}
    assert rows["Goal"] == ["**0.50**<br>250k, 60 s, 2 seeds", "**0.50**<br>600k, 60 s, 1 seed"]
    assert rows["Hard Goal"] == ["unmeasured", "**0.50**<br>250k, 60 s, 2 seeds"]
    assert rows["Move 8"] == ["**0.50**<br>500k, 60 s, 1 seed", "the same"]


def test_a_gain_has_welchs_interval_from_five_seeds():
    # Each side has variance 2.5, so the standard error is 1, and t for 8 degrees of freedom is 2.306.
    assert gain(np.arange(5.0) + 3, np.arange(5.0)) == pytest.approx((3, 0.694, 5.306), abs=1e-3)
    assert gain(np.arange(4.0) + 3, np.arange(4.0)) == pytest.approx((3, np.nan, np.nan), nan_ok=True)


def test_an_ablation_stands_beside_the_same_seeds_of_its_suite():
    results = result("hyar-goal", [{"eval_success": score} for score in (0.9, 0.8, 0.7)])
    results |= result("hyar-goal-without-waves", [{"eval_success": 0.5}, {"error": "it broke"}])
    assert report.ablations(results).splitlines()[2:] == [
        "| `hyar-goal` | waves | 0.900, 0.800 | 2.0M | 0.500, failed |  |  |"
    ]


def test_an_ablation_across_commits_is_marked():
    results = result("hyar-goal", [{"eval_success": 0.9, "commit": "new"}])
    results |= result("hyar-goal-without-waves", [{"eval_success": 0.5, "commit": "old"}])
    assert "| waves§ |" in report.ablations(results)


def test_a_suite_may_start_from_a_later_seed_and_the_table_says_which():
    suite = read_suites()["hyar-goal-budget"]
    assert list(suite.seeds) == [6, 7, 8, 9, 10]
    results = result("hyar-goal-budget", [{"seed": 6, "eval_success": 0.5}])
    assert "| `hyar-goal-budget` | 6 | 0.500 |" in report.every_seed(results)


def test_no_suite_reports_a_tuning_seed_and_ablations_and_races_share_theirs():
    suites = read_suites()
    for name, suite in suites.items():
        steers_presets = "-extras" in name
        assert {seed > 100 for seed in suite.seeds} == {steers_presets}
        whole, _, part = name.partition("-without-")
        if part:
            assert suite.seeds == suites[whole].seeds[: len(suite.seeds)]
        if name.startswith("sb3_") and name.endswith("-race"):
            assert suite.seeds == suites[name[4:].replace("td3", "ddpg")].seeds


def test_a_result_stands_after_its_suite_has_changed(tmp_path):
    saved = {"command": "python algos/ppo.py --gone 1", "runs": [{"seed": 77, "eval_return": 0.5}]}
    (tmp_path / "ppo-platform.json").write_text(json.dumps(saved))
    assert read_results(tmp_path)["ppo-platform"].scores.tolist() == [0.5]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"[a]\nseeds = 1", "lacks something.*flags"),
        ("[a]\nflags = ''\nseeds = 1".encode("utf-16"), "save it as UTF-8"),
        ("[a]\r\nflags = '--seed 2'\r\nseeds = 1".encode("utf-8-sig"), None),
    ],
)
def test_suites_as_editors_save_them(tmp_path, monkeypatch, saved, message):
    monkeypatch.setattr(catalogue, "ROOT", tmp_path)
    (tmp_path / "benchmark" / "suites").mkdir(parents=True)
    (tmp_path / "benchmark" / "suites" / "ppo.toml").write_bytes(saved)
    if message:
        with pytest.raises(UsageError, match=message):
            read_suites()
    else:
        assert read_suites()["ppo-a"].command == "algos/ppo.py --seed 2"


def test_the_curves_draw_each_seeds_success():
    results = result("hyar-general-goal", [{"curve": [[10, 1.5, 30, 0.25], [20, 3.5, 40, 0.5]]}])
    (line,) = report.curves(results, 1, "seconds").axes[1].lines
    assert line.get_xydata().tolist() == [[1.5, 0.25], [3.5, 0.5]]


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_pages_show_the_committed_results(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- report: " in text
    assert report.filled(text, read_results(report.Args().results)) == text, "run python -m benchmark.report"


def test_the_few_step_tables_give_success_rates_and_then_returns():
    results = result("sac-general-goal", [{"eval_success": 0.8, "eval_return": each} for each in (36, 39)])
    assert "| Goal | **0.80**<br>2.0M, 60 s, 2 seeds | unmeasured |  |" in report.few_steps(results).splitlines()
    assert "Sliding" not in report.few_steps(results)
    dlpa, sac, _ = report.returns(results).splitlines()[2:]
    assert "| 0.92 | 28.75 |" in dlpa
    assert sac.startswith("| `sac.py` | unmeasured | 37.5 | unmeasured |")


def test_every_suite_stands_in_one_table_of_seeds():
    names = [name for name in read_suites() if not name.endswith("-race") and "-without-" not in name]
    results = {}
    for name in names:
        results |= result(name, [{"eval_success": 0.5}])
    tables = report.every_seed, report.sloppy_teacher, report.expert_teacher, report.logs, report.changed_task
    text = "".join(table(results) for table in tables)
    assert [name for name in names if text.count(f"`{name}`") != 1] == ["ppo-general-sliding"]  # a task and a control


def test_every_ablation_stands_in_one_table():
    results = {}
    for name in read_suites():
        results |= result(name, [{"eval_success": 0.5}])
    rows = sum(len(table(results).splitlines()[2:]) for table in (report.ablations, report.advice, report.planner))
    assert rows == sum("-without-" in name for name in results)


def test_the_rules_table_has_the_mean_score_and_gap_at_each_size():
    for name, env_kwargs in catalogue.RULE_TASKS.values():
        assert env_kwargs in read_suites()[name].versus_expert
    runs = [
        {"versus_expert": {"{}": score}, "gaps": {"{}": {"the best known": gap}}}
        for score, gap in [(1, 17), (1.02, 15)]
    ]
    row = report.rules(result("ppo_units-job-shop", runs)).splitlines()[2]
    assert "| 1.010 | +16.00% on the best known |" in row
