"""Arguments written as `key=value`, which need no quotes in any shell."""

import ast
import json
import re
from collections.abc import Iterable
from typing import Any

from wrappers.errors import UsageError


def is_assignment(word: str) -> bool:
    return bool(re.match(r"[\w*][\w.\[\]-]*=", word))


def read_literal(text: str) -> Any:
    """JSON, or the same as Python prints it. Anything else raises a ValueError."""
    try:
        return json.loads(text)
    except ValueError as error:
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError):
            raise error from None


def read_assignments(words: Iterable[str]) -> dict[str, Any]:
    """A value that is not a literal is text.

    >>> read_assignments(["size=4", "noisy=False", "map=maps/a.xml", "range=[0,1]"])
    {'size': 4, 'noisy': False, 'map': 'maps/a.xml', 'range': [0, 1]}
    """
    values = {}
    for word in words:
        key, _, text = word.partition("=")
        try:
            values[key] = read_literal(text)
        except ValueError:
            if text.startswith(("[", "{")) or re.search(r",\w*=|,$", text):
                raise UsageError(
                    f"Cannot read {word}. Put spaces between arguments and none within one: size=4 range=[0,1] name=a"
                ) from None
            values[key] = text
    return values
