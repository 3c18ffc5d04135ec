"""Write the tables and curves of the README and of benchmark/results from the result files.

    python -m benchmark.report

In a page, what stands between `<!-- report: NAME -->` and `<!-- end -->` is replaced by the table of that name.
"""

import math
import re
import sys
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

from benchmark.suites.catalogue import HYBRID_TASKS, ROOT, RULE_TASKS, read_suites
from benchmark.suites.results import Result, read_results
from wrappers import UsageError
from wrappers.commands.statistics import gain, interquartile_mean

Results = dict[str, Result]

PAGES = [ROOT / "README.md", *(ROOT / "benchmark" / "results" / name for name in ("README.md", "seeds.md"))]
TITLES = [task.replace("-", " ").title() for task in HYBRID_TASKS]
HEADLINE_SCRIPTS = ("hyar", "ppo", "sb3_ppo")
HEADLINE_TASKS = ("platform", "goal", "hard-goal", "catch-point", "move-10")
PUBLISHED = tomllib.loads((ROOT / "benchmark" / "published.toml").read_text(encoding="utf-8"))
PAPER = PUBLISHED["HyAR-TD3 (Li et al., 2022, Table 2)"]
DLPA = PUBLISHED["DLPA (arXiv 2404.03037)"]
EXPERT = "the expert: 1"
# The general presets' other tasks: a title, and what there is to match.
OTHER_TASKS = {
    "moving": ("Moving", "DI-engine: about 1.7<br>3.0M"),
    "sliding": ("Sliding", ""),
    "inventory": ("Inventory", EXPERT),
    "energy": ("Energy", EXPERT),
    "offloading-8": ("Offloading, 8 devices", EXPERT),
    "offloading-32": ("Offloading, 32 devices", EXPERT),
    "dispatch": ("Dispatch", EXPERT),
    "cologne": ("Cologne's junction, held out", EXPERT),
    "ingolstadt": ("Ingolstadt's junction, held out", EXPERT),
    "mobile-env": ("mobile-env, held out", "random play: {random}"),
    "mars-rover": ("MarsRover, held out", "random play: {random}"),
    "cartpole": ("CartPole", ""),
    "acrobot": ("Acrobot", ""),
    "pendulum": ("Pendulum", ""),
    "hopper": ("Hopper", ""),
    "half-cheetah": ("HalfCheetah", ""),
}


@dataclass
class Args:
    results: Path = ROOT / "benchmark" / "results"
    """the folder of result files"""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def label(script: str) -> str:
    return f"Stable-Baselines3 {script.split('_')[1].upper()}" if script.startswith("sb3_") else f"`{script}.py`"


def number(score: float, digits: int = 3) -> str:
    return (f"{score:.{digits}f}" if abs(score) < 10 else f"{score:.1f}").replace("-", "−")


def short(steps: float) -> str:
    return f"{steps / 1e6:.1f}M" if steps >= 999_500 else f"{steps / 1e3:.3g}k"


def cost(result: Result) -> tuple[str, str]:
    """Mean steps, and the mean CPU time of the whole command. A resumed run has no such time, nor one on Windows."""
    steps, seconds = result.values("global_step").mean(), result.values("cpu_seconds").mean()
    return short(steps), "untimed" if math.isnan(seconds) else f"{seconds:.0f} s"


def mean_score(result: Result, digits: int = 3) -> str:
    if result.failed:
        return f"{result.failed} of {len(result.runs)} failed"
    return number(result.scores.mean(), digits) + marks(result)


def marks(result: Result) -> str:
    return "†" * (result.settings.get("reward_min") is not None)


def cell(result: Result | None) -> str:
    if result is None:
        return "unmeasured"
    if result.failed:
        return mean_score(result)
    mean, count = result.scores.mean(), len(result.runs)
    score = f"{mean:,.{2 if abs(mean) < 10 else 0}f}".replace("-", "−")
    few = f", {count} seed{'s' * (count > 1)}" * (count < 5)
    return f"**{score}**{marks(result)}<br>{', '.join(cost(result))}{few}"


def general_result(results: Results, script: str, task: str) -> Result | None:
    if script == "sb3_ppo":  # its defaults take no hybrid task
        return results.get(f"sb3_ppo_defaults-general-{task}") or results.get(f"sb3_ppo-{task}")
    return results.get(f"{script}-general-{task}")


def general_cell(results: Results, script: str, task: str) -> str:
    """Empty where there is nothing to run."""
    names = f"{script}-general-{task}", f"{script}_defaults-general-{task}"
    result = general_result(results, script, task)
    return cell(result) if result or read_suites().keys() & names else ""


def general_tasks() -> dict[str, tuple[str, str]]:
    """Each task's title, and what there is to match."""
    hybrid = zip(HYBRID_TASKS, TITLES, PAPER["scores"], PAPER["steps"], strict=True)
    papers = {task: (title, f"HyAR paper: {score:.2f}<br>{short(steps)}") for task, title, score, steps in hybrid}
    return papers | OTHER_TASKS


def general(results: Results) -> str:
    rows = []
    for task, (title, target) in general_tasks().items():
        ours = results.get(f"ppo-general-{task}")
        random = number(ours.values("random_return").mean()) if ours else "unmeasured"
        cells = [general_cell(results, script, task) for script in ("ppo", "hyar", "sb3_ppo")]
        rows.append([title, target.format(random=random), *cells])
    return table(["", "To match", "`ppo.py`", "`hyar.py`", "Stable-Baselines3 PPO"], rows)


def headline(results: Results) -> str:
    """The README's table: a few tasks' scores alone, and the steps of the first."""
    scripts, paper = ("ppo", "hyar", "sac", "sb3_ppo"), dict(zip(HYBRID_TASKS, PAPER["scores"], strict=True))
    found = {task: [general_result(results, script, task) for script in scripts] for task in HEADLINE_TASKS}
    rows = [
        [general_tasks()[task][0], f"{paper[task]:.2f}" if task in paper else ""]
        + [mean_score(result, digits=2) if result else "" for result in row]
        for task, row in found.items()
    ]
    steps = [cost(result)[0] if result else "" for result in found[HEADLINE_TASKS[0]]]
    rows.append(["Steps", f"{short(min(PAPER['steps']))} to {short(max(PAPER['steps']))}", *steps])
    return table(["", "The HyAR paper", *map(label, scripts)], rows)


def general_table(results: Results, *scripts: str) -> str:
    """Only the tasks for which one of these scripts has a suite."""
    rows = [
        [title, *(general_cell(results, script, task) for script in scripts)]
        for task, (title, _) in general_tasks().items()
    ]
    return table(["", *map(label, scripts)], [row for row in rows if any(row[1:])])


def other_scripts(results: Results) -> str:
    return general_table(results, "ddpg", "pdqn", "dqn", "iqn")


def few_steps(results: Results) -> str:
    return general_table(results, "sac", "mpc", "sb3_sac")


def returns(results: Results) -> str:
    """DLPA gives returns where the other papers give success rates."""
    rows = [["DLPA (arXiv 2404.03037) ‡", *(f"{each:g}" for each in DLPA["returns"])]]
    for script in "sac", "mpc":
        found = [results.get(f"{script}-general-{task}") for task in HYBRID_TASKS]
        means = [number(each.values("eval_return").mean()) + marks(each) if each else "unmeasured" for each in found]
        rows.append([label(script), *means])
    return table(["Mean return", *TITLES], rows)


def hybrid_results(results: Results) -> dict[str, list[Result | None]]:
    rows = {script: [general_result(results, script, task) for task in HYBRID_TASKS] for script in HEADLINE_SCRIPTS}
    return {script: row for script, row in rows.items() if any(row)}


def within_budget(results: Results, task: str, budget: int) -> Result | None:
    """HyAR's -budget suite, or else its default one, if all its runs kept within these steps."""
    result = results.get(f"hyar-{task}-budget") or results.get(f"hyar-{task}")
    return result if result and np.nan_to_num(result.values("global_step")).max() <= budget else None


def tuned(results: Results) -> str:
    """The tasks that have a preset of their own."""
    rows = []
    for task, title, score, budget in zip(HYBRID_TASKS, TITLES, PAPER["scores"], PAPER["steps"], strict=True):
        paper, hyar, ppo = (results.get(f"{script}-{task}") for script in ("hyar_paper", "hyar", "ppo"))
        within = within_budget(results, task, budget)
        longer = "the same" if hyar and hyar is within else cell(hyar)
        if paper or hyar or ppo:
            rows.append(
                [
                    title,
                    f"**{score:.2f}**<br>{short(budget)}",
                    cell(paper),
                    cell(within),
                    longer,
                    cell(ppo) if ppo else "",
                ]
            )
    header = ["The HyAR paper", "`hyar_paper.py`, as published", "Tuned HyAR, in the paper's steps"]
    return table(["", *header, "Tuned HyAR, by default", "`ppo.py`, by default"], rows)


def published(results: Results) -> str:
    """All but the rows that other tables have."""
    rows = [
        [source + " ‡" * entry.get("second_hand", False), *("" if math.isnan(x) else f"{x:g}" for x in entry["scores"])]
        for source, entry in PUBLISHED.items()
        if entry not in (PAPER, DLPA)
    ]
    return table(["", *TITLES], rows)


def interval(*scores_by_task: np.ndarray) -> str:
    middle, low, high = interquartile_mean(*scores_by_task)
    return number(middle) + ("" if math.isnan(low) else f" ({number(low)} to {number(high)})")


def overall(results: Results) -> str:
    """Only for scripts that finished every run of every task."""
    rows = []
    for script, row in hybrid_results(results).items():
        whole = [result.scores for result in row if result and not result.failed]
        rows.append([label(script), interval(*whole) if len(whole) == len(row) else "incomplete"])
    return table(["", "Interquartile mean over the eight tasks (95% interval)"], rows)


def listed(scores: np.ndarray) -> str:
    return ", ".join("failed" if math.isnan(score) else number(score) for score in scores)


def ablation_table(results: Results, pattern: str) -> str:
    """Each suite named X-without-Y, where X matches, beside the same seeds of X."""
    rows = []
    for name, without in results.items():
        whole_name, _, part = name.partition("-without-")
        if part and re.match(pattern, whole_name) and (whole := results.get(whole_name)):
            without = replace(without, runs=without.runs[: len(whole.runs)])
            same_seeds = replace(whole, runs=whole.runs[: len(without.runs)])
            sides = [(listed(side.scores), "" if side.failed else cost(side)[0]) for side in (same_seeds, without)]
            mean, low, high = gain(same_seeds.scores, without.scores)
            spread = "" if math.isnan(low) else f" ({number(low)} to {number(high)})"
            difference = "" if math.isnan(mean) else number(mean) + spread
            mark = "§" * (len({run.get("commit") for run in (*same_seeds.runs, *without.runs)}) > 1)
            rows.append([f"`{whole_name}`", part + mark, *sides[0], *sides[1], difference])
    return table(["Suite", "Part", "With it, by seed", "Steps", "Without it", "Steps", "Gain (95% interval)"], rows)


def ablations(results: Results) -> str:
    return ablation_table(results, "hyar-(?!general)")


def advice(results: Results) -> str:
    return ablation_table(results, r"\w+-general|ppo")


def planner(results: Results) -> str:
    return ablation_table(results, "mpc-")


def start_table(results: Results, pattern: str) -> str:
    rows = [
        [f"`{name}`", listed(result.scores), mean_score(result), *cost(result)]
        for name, result in results.items()
        if re.search(pattern, name)
    ]
    return table(["Suite", "Scores, from seed 1", "Mean", "Steps", "CPU time"], rows)


def limits(results: Results) -> str:
    rows = []
    for name, result in results.items():
        for key, most in result.settings.get("limit", {}).items():
            costs, rule = result.values(f"eval_{key}_sum"), result.values("baseline_return").mean()
            by_seed = ", ".join(f"{each:.4g}" for each in costs)
            baseline = (
                "" if math.isnan(rule) else f"{number(rule)} at {result.values(f'baseline_{key}_sum').mean():.3g}"
            )
            steps = f"{cost(result)[0]} + {short(result.values('check_steps').mean())}"
            rows.append([f"`{name}`", f"{most:g}", by_seed, listed(result.scores), baseline, steps, cost(result)[1]])
    return table(["Suite", "Limit", "Cost, from seed 1", "Return", "The rule", "Steps + checks", "CPU time"], rows)


def sloppy_teacher(results: Results) -> str:
    return start_table(results, "-sloppy-")


def expert_teacher(results: Results) -> str:
    return start_table(results, "-expert-")


def logs(results: Results) -> str:
    return start_table(results, "_logs-")


def changed_task(results: Results) -> str:
    return start_table(results, "_changed-|-more-demand|ppo-general-sliding")


def every_seed(results: Results) -> str:
    rows = []
    for name, result in results.items():
        if re.search("-race$|-without-|-sloppy-|-expert-|_logs-|_changed-|-more-demand", name):  # in other tables
            continue
        each = [f"`{name}`", str(result.runs[0]["seed"]), listed(result.scores)]
        if result.failed:
            rows.append([*each, *[""] * 6])
            continue
        spread = interval(result.scores) if len(result.runs) >= 4 else ""
        episodes = f"{result.runs[0]['eval_episodes']:,}"
        rows.append([*each, mean_score(result), spread, episodes, *cost(result), result.processor])
    scores = ["First seed", "Scores", "Mean", "Interquartile mean"]
    return table(["Suite", *scores, "Episodes", "Steps", "CPU time", "Processor"], rows)


def races(results: Results) -> str:
    """Each of our scripts against the peer of the same algorithm."""

    def times(result: Result) -> str:
        return ", ".join("never" if math.isinf(seconds) else f"{seconds:.1f}" for seconds in result.seconds_to_stop())

    rows = []
    for name, ours in results.items():
        peer = results.get("sb3_" + name.replace("ddpg", "td3"))
        if not (peer and name.endswith("-race")):
            continue
        our_time, its_time = (np.median(result.seconds_to_stop()) for result in (ours, peer))
        if len({run.get("launch") for run in ours.runs + peer.runs}) > 1:
            ratio = "not from one launch"
        else:
            ratio = "" if math.isinf(our_time + its_time) else f"{its_time / our_time:.1f}"
        task = f"{ours.settings.get('env_id')} to {ours.settings.get('stop_return')}"
        rows.append([f"{label(ours.suite.script)}, {task}", times(ours), times(peer), ratio])
    return table(["", "Our seconds, by seed", "Stable-Baselines3's", "Ratio of medians"], rows)


def memory(results: Results) -> str:
    names = {"repeat-previous": "RepeatPreviousEasy", "repeat-first": "RepeatFirstEasy"}
    names |= {"position-only-cartpole": "PositionOnlyCartPoleEasy"}
    found = {title: results.get(f"ppo_gru-{task}") for task, title in names.items()}
    rows = [[title, listed(result.scores), *cost(result)] for title, result in found.items() if result]
    return table(["Task", "Return, by seed", "Steps", "CPU time"], rows)


def rules(results: Results) -> str:
    """The plain command on the tasks that have a rule, with the mean gaps to their known answers."""
    rows = []
    for title, (name, env_kwargs) in RULE_TASKS.items():
        if result := results.get(name):
            scores = result.versus_expert(env_kwargs)
            gaps = [run.get("gaps", {}).get(env_kwargs, {}) for run in result.runs]
            means = {known: np.mean([each.get(known, math.nan) for each in gaps]) for known in gaps[0]}
            text = "<br>".join(f"{gap:+.2f}% on {known}" for known, gap in means.items() if known != "the expert")
            summary = [mean_score(result), ""] if result.failed else [number(scores.mean()), text]
            rows.append([title, label(result.suite.script), listed(scores), *summary, *cost(result)])
    return table(["", "Script", "Score, by seed", "Mean", "Gap", "Steps", "CPU time"], rows)


def rules_in_short(results: Results) -> str:
    """The same for the README."""
    rows = []
    for title, (name, env_kwargs) in RULE_TASKS.items():
        if result := results.get(name):
            score = mean_score(result) if result.failed else number(result.versus_expert(env_kwargs).mean())
            rows.append([title, score, label(result.suite.script), str(len(result.runs)), *cost(result)])
    return table(["", "Score", "Script", "Seeds", "Steps", "CPU time"], rows)


TABLES = {
    table.__name__: table
    for table in (
        *(headline, general, other_scripts, few_steps, returns, tuned, published, overall, races, every_seed),
        *(rules, rules_in_short),
        *(ablations, advice, planner, limits, sloppy_teacher, expert_teacher, logs, changed_task, memory),
    )
}


def filled(page: str, results: Results) -> str:
    pattern = re.compile(r"(<!-- report: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda match: f"{match[1]}\n\n{TABLES[match[2]](results)}\n\n{match[3]}", page)


def curves(results: Results, column: int, unit: str) -> Figure:
    """Every seed's validations against one column of the saved curves. The dot is the final evaluation."""
    figure = Figure(figsize=(11, 5), layout="constrained")
    grid, legend = figure.subplots(2, 4, sharey=True), {}
    for script, row in hybrid_results(results).items():
        colour = f"C{HEADLINE_SCRIPTS.index(script)}"
        for axes, result in zip(grid.flat, row, strict=True):
            for run in result.runs if result else []:
                if result and "curve" in run:
                    points = np.array(run["curve"], dtype=float)[:, [column, 3 if result.by_success else 2]]
                    style = {"color": colour, "alpha": 0.6, "linewidth": 1, "markersize": 4, "markevery": [-1]}
                    (legend[label(script).strip("`")],) = axes.plot(*points.T, "o-", **style)
    for axes, title in zip(grid.flat, TITLES, strict=True):
        axes.set(title=title, xlim=(0, None), ylim=(-0.02, 1.02))
        axes.ticklabel_format(axis="x", scilimits=(0, 4), useMathText=True)
        axes.grid(alpha=0.3)
    figure.supxlabel(unit)
    figure.supylabel("success rate, or return on Platform")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    return figure


def main(args: Args) -> None:
    results = read_results(args.results)
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    for column, (name, unit) in enumerate([("steps", "environment steps"), ("seconds", "seconds of training")]):
        curves(results, column, unit).savefig(ROOT / "docs" / "images" / f"hybrid-{name}.png", dpi=90)


if __name__ == "__main__":
    try:
        main(tyro.cli(Args, description=__doc__))
    except UsageError as error:
        sys.exit(f"error: {error}")
