"""A run's logs, after an editor or a spreadsheet has saved them."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.wrappers.training.toy import Args, train
from wrappers import UsageError
from wrappers.training import read_episodes, read_metrics

EITHER = {
    "a byte order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "blank lines": lambda text: text.replace("\n", "\n\n") + " \n",
}
SPREADSHEET = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "empty cells and rows": lambda text: text.replace("nan", "") + ",,,\n",
    "sorted": lambda text: text[: text.index("\n") + 1] + "".join(text.splitlines(True)[:0:-1]),
}
FORMS = [(file, form) for file in ("episodes.csv", "metrics.jsonl") for form in EITHER]


@pytest.fixture
def saved():
    train(Args(run_dir="run", env_kwargs={"reward": 0.25}))


@pytest.mark.parametrize(("file", "form"), FORMS + [("episodes.csv", form) for form in SPREADSHEET])
def test_ordinary_forms_resume_whole(saved, file, form):
    rows, path = read_metrics("run"), Path("run", file)
    path.write_bytes((EITHER | SPREADSHEET)[form](path.read_text()).encode())
    assert (read_metrics("run"), len(read_episodes("run")["return"])) == (rows, 12)
    train(Args(resume="run", total_timesteps=52))
    assert read_metrics("run")[:4] == rows
    episodes = read_episodes("run")
    assert episodes["global_step"].tolist() == np.repeat([6, 12, 18, 24, 30, 36, 46, 52], 2).tolist()
    assert (set(episodes["return"]), np.isnan(episodes["success"]).all()) == ({0.75}, True)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        *(
            (file, lambda text, encoding=encoding: text.encode(encoding), "not UTF-8.*save it as UTF-8")
            for file in ("episodes.csv", "metrics.jsonl")
            for encoding in ("utf-16", "utf-16-le", "utf-16-be")
        ),
        ("episodes.csv", lambda text: f"My run\n{text}".encode(), "first line is 'My run'"),
        ("episodes.csv", lambda text: text.replace("\n", ",7\n").encode(), "first line is"),
        ("episodes.csv", lambda text: f"{text}Total,9,36,\n".encode(), "Total"),
        ("episodes.csv", lambda text: f"{text.replace(',', ';')}1.000;0,5;3;1\n".encode(), "commas and points"),
        ("metrics.jsonl", lambda text: text.replace(",", ",\n").encode(), "line 1 is not a JSON object"),
    ],
)
def test_other_forms_are_refused_by_name_and_left_alone(saved, file, change, message):
    def files():
        return {path: path.read_bytes() for path in Path("run").iterdir()}

    Path("run", file).write_bytes(change(Path("run", file).read_text()))
    before = files()
    with pytest.raises(UsageError, match=f"{file}.*{message}"):
        train(Args(resume="run", total_timesteps=52))
    assert files() == before
