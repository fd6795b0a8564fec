"""The runner's folder in its container: the job's own, around a release that no job can alter.

/__runner/            the config and _diag/, which the runner must be able to write
  bin/ externals/     the release, read-only
/__hooks/             read-only: the hooks, and the worker's socket
"""

import base64
import json
import os
import re
import shutil
import ssl
from pathlib import Path

from agent.containers.launcher import Process
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.folder import WORK, JobFolder

ROOT = "/__runner"
HOOKS = "/__hooks"
_HOOK_SCRIPTS = {
    "ACTIONS_RUNNER_CONTAINER_HOOKS": "container.js",
    "ACTIONS_RUNNER_HOOK_JOB_STARTED": "job_started.js",
    "ACTIONS_RUNNER_HOOK_JOB_COMPLETED": "job_completed.js",
}

# A plain ROCm or CUDA image may have neither ICU nor certificates. Steps inherit these variables,
# so they are set only where the runner could not do without.
_START = f"""
has() {{ for path; do [ -e "$path" ] && return; done; }}
has /usr/lib*/libicuuc.so* /usr/lib/*/libicuuc.so* || export DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1
has "$SSL_CERT_FILE" /etc/ssl/certs/*.[cp][re][tm] /etc/ssl/*.pem ||
    ! has {HOOKS}/ca.pem || export SSL_CERT_FILE={HOOKS}/ca.pem
echo $$ >{ROOT}/.pid
exec {ROOT}/bin/Runner.Listener run
"""
LISTENER = Process(
    ["sh", "-c", _START],
    ROOT,
    {name: f"{HOOKS}/{script}" for name, script in _HOOK_SCRIPTS.items()}
    | {"ACTIONS_RUNNER_RETURN_VERSION_DEPRECATED_EXIT_CODE": "1"},
)
# Only the listener: it stops its job in order, and tells GitHub.
SHUT_DOWN = Process(["sh", "-c", f'read -r pid <{ROOT}/.pid && kill -s INT "$pid"'], "/")


class Root:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._root = folder.mounts / "runner"
        self.socket = folder.pipes / "hooks/socket"

    def create(self, release: Path) -> list[str]:
        """Returns the container's binds."""
        parts = ("bin", "externals")
        for part in parts:
            (self._root / part).mkdir(parents=True)
        self._root.chmod(0o777)
        hooks = self._folder.create_pipes(self.socket.parent.name)
        files = dict.fromkeys(_HOOK_SCRIPTS.values(), Path(__file__).with_name("hook.js"))
        if certificates := ssl.get_default_verify_paths().cafile:
            files["ca.pem"] = Path(certificates)
        for name, source in files.items():
            shutil.copyfile(source, hooks / name).chmod(0o644)
        return [
            f"{self._root}:{ROOT}",
            *(f"{release / part}:{ROOT}/{part}:ro" for part in parts),
            f"{hooks}:{HOOKS}:ro",
        ]

    def configure(self, encoded: str) -> None:
        """As files: an argument or a variable would show in /proc, and to `docker inspect`."""
        for name, content in config_files(encoded).items():
            with open(self._root / name, "xb") as file:
                os.fchmod(file.fileno(), 0o666)  # the image's user may be anyone
                file.write(content)


def config_files(encoded: str) -> dict[str, bytes]:
    """With the work folder where job containers have it, so that a path means one thing."""
    try:
        packed = json.loads(base64.b64decode(encoded))
        files = {name: base64.b64decode(content) for name, content in packed.items()}
        ours = {"workfolder": WORK, "disableupdate": True}
        settings = {key.lower(): value for key, value in json.loads(files[".runner"]).items()}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise JobError("GitHub's config for the runner cannot be read.", Cause.RUNNER) from None
    if odd := [name for name in files if not re.fullmatch(r"\.\w{1,60}", name, re.ASCII)]:
        raise JobError(f"GitHub's config for the runner names a file {odd[0]!r}.", Cause.RUNNER)
    return files | {".runner": json.dumps(settings | ours).encode()}
