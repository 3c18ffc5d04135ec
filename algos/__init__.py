"""One self-contained training script per algorithm."""

import importlib.util
from pathlib import Path

_found = importlib.util.find_spec("wrappers")
if _found and _found.origin and not Path(_found.origin).with_name("training").is_dir():
    raise ImportError(
        f"{_found.origin} hides HybridRL's package of the same name. Rename it, or start Python with -P, which leaves "
        "the current folder out of the search: python -P -m algos.ppo",
        name=__name__,  # so that `python -m` shows the message without a traceback
    )
