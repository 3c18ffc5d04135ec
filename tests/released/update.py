"""Store a run of each script that has none, and list new public names: python -m tests.released.update

It never replaces a stored run or drops a name. Delete by hand what has not been released.
"""

import contextlib
import io
import sys

import pytest

from tests.released import names, runs
from tests.scripts import SCRIPTS, skip_pictures


def main():
    skip_pictures(pytest.MonkeyPatch())
    for name in SCRIPTS:
        if not (runs.CURRENT / name).exists():
            with contextlib.redirect_stdout(io.StringIO()):
                runs.store(name)
            print(f"Stored a run of {name}.")
    released, now = names.listed(), names.current()
    broken = names.broken(released, now)
    names.LIST.write_text("".join(f"{line}\n" for line in sorted(released | now)))
    print(f"Listed {len(now - released)} new lines in {names.LIST.name}.")
    if broken:
        sys.exit("These are listed, but are gone or have changed:\n" + "\n".join(broken))


if __name__ == "__main__":
    main()
