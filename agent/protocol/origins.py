"""Where a forge says that a run comes from. A user's own run can claim any repository."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

# OWNER/NAME or OWNER/*, after an optional FORGE: for a hub that serves two.
REPOSITORY_PATTERN = r"((gitea|github):)?[\w.-]+/([\w.-]+|\*)"


class Origin(NamedTuple):
    forge: str
    repository: str | None  # None for a runner that has not yet been given a job
    from_fork: bool = False

    def is_among(self, patterns: Iterable[str]) -> bool:
        names = self.repository, f"{self.forge}:{self.repository}"
        return self.repository is not None and any(
            fnmatchcase(str(name).lower(), pattern.lower())
            for pattern in patterns
            for name in names
        )
