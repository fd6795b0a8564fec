"""What the oldest supported Pythons get wrong, which a test run on a newer one would not show."""

import ast
import re
from pathlib import Path

import agent

POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)([*+?]|\{[\d,]+\})\+")


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5, `(?:a|b)*+` can end in the wrong place, and Debian 12 has 3.11.2.

    `(?>(?:a|b)*)` means the same, and is right in all.
    """
    found = [
        f"{file}:{node.lineno}"
        for file in Path(agent.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and POSSESSIVE_GROUP.search(str(node.value))
    ]
    assert found == []
