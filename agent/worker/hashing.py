"""`hashFiles`."""

from agent.worker.folder import JobFolder
from agent.workflow.expressions import Value


def hash_files(folder: JobFolder, workspace: str, *patterns: Value) -> str:
    raise NotImplementedError
