"""Stands in for a program that cannot be had in a test, inside a job's container.

Usage: program.py PATH ARGUMENT...

It writes to the job's log how PATH was called and what it could see. Then it leaves behind the
little that the workflow's later steps need of the real one.
"""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

WORKSPACE = Path(os.environ.get("GITHUB_WORKSPACE", "/nonexistent"))  # sudo drops the variable


def devices():
    """The accelerator nodes that the kernel lets us open. No driver serves them, hence ENXIO."""
    for pattern in ("accel*", "vfio/*", "kfd", "dri/*", "nvidia*"):
        for node in Path("/dev").glob(pattern):
            try:
                node.open().close()
            except OSError as error:
                if error.errno == errno.ENXIO:
                    yield str(node)


def files():
    for path in WORKSPACE.rglob("*"):
        if path.is_file() and not {".git", ".github"} & set(path.parts):
            yield str(path.relative_to(WORKSPACE)), path.read_text()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def gcloud(*arguments):
    *_, source, folder = arguments
    if source.startswith("gs://empty/"):
        sys.exit("No URLs matched.")
    write(Path(folder, Path(source).name.replace("*", "_")), source)


def python(*arguments):
    match arguments:
        case "-m", "venv", folder:
            scripts = Path(folder, "bin").absolute()
            write(scripts / "activate", f'export PATH="{scripts}:$PATH"\n')
            for name in ("python", "pip", "pytest", "ds_report"):
                shutil.copy(program, scripts / name)
        case "-c", _:
            print("/from/python")


def cmake(*arguments):
    match arguments:
        case "-S", source, "-B", build, *_:
            write(Path(build, "configured"), Path(source, "CMakeLists.txt").read_text())
        case "--build", build, *_:
            shutil.copy(Path(build, "configured"), Path(build, "built"))


def make(target):
    if target == "wheel":
        write(Path("dist", f"{os.environ['PYTHON']}.whl"), "built")


def auditwheel(_, wheel, __, folder, *___):
    write(Path(folder, Path(wheel).name), f"{Path(wheel).read_text()} and repaired")


program, *arguments = sys.argv[1:]
call = {
    "program": program,
    "arguments": arguments,
    "cwd": os.getcwd(),
    "env": dict(os.environ),
    "devices": sorted(devices()),
    "files": dict(files()),
}
print("called:", json.dumps(call), file=sys.stderr, flush=True)
effects = {effect.__name__: effect for effect in (gcloud, python, cmake, make, auditwheel)}
if effect := effects.get(Path(program).name.rstrip("0123456789.")):
    effect(*arguments)
