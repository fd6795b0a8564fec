"""Collects what is wrong with a file, so that one pass reports all of it."""

from collections.abc import Iterable
from itertools import islice

from agent.protocol.errors import UsageError, did_you_mean
from agent.workflow.model import Problem
from agent.workflow.template import Place

MAX_PROBLEMS = 100


class WorkflowError(UsageError):
    """A workflow or an action that is not valid. The message has a line for each problem."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        # An alias repeats the problems of its anchor, place and all.
        self.problems = tuple(sorted(set(problems)))
        super().__init__("\n".join(map(str, self.problems)))


class Problems:
    def __init__(self) -> None:
        self._found: set[Problem] = set()

    def add(self, place: Place, message: str) -> None:
        """Gives up at the limit, past which nobody reads on."""
        self._found.add(Problem(place, message))
        if len(self._found) == MAX_PROBLEMS:
            last = max(self._found).place
            self._found.add(Problem(last, f"There may be more than these {MAX_PROBLEMS} problems."))
            self.raise_any()

    def raise_any(self) -> None:
        if self._found:
            raise WorkflowError(self._found)


def near_misses(unknown: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """`did_you_mean` for a few words. Both lists are the user's, and comparing them is costly."""
    candidates = [name[:100] for name in islice(known, 300)]
    return {word: did_you_mean(word[:100], candidates) for word in islice(unknown, 5)}


def quoted(text: str) -> str:
    """Users' text for a message: short, on one line, and with invisible characters spelled out."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
