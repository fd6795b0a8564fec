"""Sets up the workflows of JAX, IREE, DeepSpeed and Catalyst, which run byte for byte as they are.

Each `prepare_*` takes an Agent that has not started. It gives it a host, settings and a project,
and returns the arguments of `agent`, beginning with "run". More may be added to them.
"""

import re
import shutil

from tests.support.fleet import git, make_repository, write_files
from tests.support.hosts import build_host
from tests.support.recording import STAND_IN, javascript_action, recording_image
from tests.support.shared import shared_data

JAX_RUNNERS = {
    "linux-x86-ct5lp-224-8tpu": {"devices": "tpu-v5e-x8"},
    "linux-x86-ct4p-240-4tpu": {"devices": "tpu-v4-x4"},
}
PYTHONS = ("3.9", "3.10", "3.11", "3.12")

IREE_CALLER = """
    on: push
    jobs:
      build_packages:
        runs-on: ubuntu-latest
        steps:
          - run: mkdir wheelhouse; printf "run $GITHUB_RUN_ID" > wheelhouse/iree_base_runtime.whl
          - uses: actions/upload-artifact@v4
            with: {name: linux_x86_64_release_packages, path: wheelhouse}
      test_amd_w7900:
        needs: build_packages
        uses: ./.github/workflows/pkgci_test_amd_w7900.yml
"""
IREE_SCRIPTS = (
    "build_tools/scripts/git/update_runtime_submodules.sh",
    "build_tools/pkgci/setup_venv.py",
    "build_tools/pkgci/build_tests_using_package.sh",
    "build_tools/cmake/ctest_all.sh",
)
# The key in .dep-versions, the repository, and the folder that cmake is pointed at.
CATALYST_DEPENDENCIES = (
    ("llvm", "llvm/llvm-project", "llvm"),
    ("mhlo", "tensorflow/mlir-hlo", "."),
    ("enzyme", "EnzymeAD/Enzyme", "enzyme"),
)


def written_in(project, pattern):
    """An address in a project's workflows, which the tests need not repeat."""
    files = sorted((shared_data("reference") / project).glob(".github/workflows/*.y*ml"))
    return re.search(pattern, "".join(file.read_text() for file in files))[1]


def prepare_jax(agent, engine, host="tpu-v5e-8"):
    """The workflow's defaults are for the v5e-8. Its last step calls run_bazel_test_tpu.sh."""
    _project(agent, "jax", {"ci/run_bazel_test_tpu.sh": STAND_IN})
    build_host(host, agent.root)
    image = recording_image(engine, "ml-build", ["gcloud", "python3.12"])
    agent.configure(
        containers={"image_aliases": {written_in("jax", r'container: "(.+)"'): image}},
        profiles=JAX_RUNNERS,
    )
    return ["run", ".github/workflows/bazel_test_tpu.yml", "--input", "clone_main_xla=0"]


def prepare_iree(agent, engine):
    caller = ".github/workflows/pkgci.yml"
    _project(agent, "iree", {caller: IREE_CALLER, **dict.fromkeys(IREE_SCRIPTS, STAND_IN)})
    build_host("amd-w7900-x2", agent.root)
    _provide_setup_python(agent)
    profile = {"devices": "amd-w7900-x1", "image": _ubuntu(engine)}
    agent.configure(profiles={"iree-w7900": profile})
    return ["run", caller]


def prepare_deepspeed(agent, engine):
    """A pull request changes the files that are edited in the working tree."""
    sources = ("deepspeed/__init__.py", "docs/index.md", "tests/unit/test_zero.py")
    _project(agent, "deepspeed", dict.fromkeys(sources, ""))
    build_host("amd-w7900-x2", agent.root)
    inputs = {"filters": "", "predicate-quantifier": "some"}
    paths_filter = javascript_action("paths-filter", inputs)
    git(make_repository(_forge(agent) / "dorny/paths-filter", paths_filter), "tag", "v3")
    agent.configure(containers={"default_image": _ubuntu(engine)})
    return ["run", ".github/workflows/cpu-torch-latest.yml"]


def prepare_catalyst(agent, engine):
    """Each dependency's CMakeLists.txt reads "pinned KEY" at the commit that Catalyst pins."""
    pins = ""
    for key, repository, folder in CATALYST_DEPENDENCIES:
        file = f"{folder}/CMakeLists.txt"
        source = make_repository(_forge(agent) / repository, {file: f"pinned {key}"})
        pins += f"{key}={git(source, 'rev-parse', 'HEAD')}\n"
        write_files(source, {file: f"later {key}"})
        git(source, "commit", "--all", "--message=Move on")
    sources = {f"{folder}/CMakeLists.txt": folder for folder in ("mlir", "runtime")}
    _project(agent, "catalyst", {".dep-versions": pins, **sources})
    build_host("cpu-only", agent.root)
    _provide_setup_python(agent)

    programs = ["yum", "make", "auditwheel", "gcc", "g++"]
    for python in PYTHONS:  # pip installs cmake in a folder that is not on the image's PATH
        programs += [f"python{python}", f"/opt/_internal/cpython-{python}.1/bin/cmake"]
    # CentOS has bash as its sh, and no Node.
    setup = "ln -sf bash /bin/sh; rm /usr/bin/node /usr/bin/nodejs"
    manylinux = recording_image(engine, "manylinux", programs, {"/etc/yum.conf": "[main]\n"}, setup)
    images = {
        "default_image": _ubuntu(engine),
        "image_aliases": {written_in("catalyst", r'container_img: \["(.+)"'): manylinux},
    }
    agent.configure(containers=images)
    return ["run", ".github/workflows/build-wheel-linux-x86_64.yaml"]


def _project(agent, name, files):
    shutil.copytree(shared_data("reference") / name / ".github", agent.project / ".github")
    make_repository(agent.project, files)
    # With a forge and a Node of its own, the agent has nothing to ask of the network.
    node = agent.folder / "node"
    # Unlike dash, bash passes on names such as INPUT_PYTHON-VERSION.
    write_files(node, {"bin/node": '#!/bin/bash\nexec /usr/bin/node "$@"\n'})
    agent.configure(actions={"base_url": _forge(agent).as_uri(), "node": {"20": str(node)}})


def _forge(agent):
    """The folder that stands in for github.com."""
    return agent.folder / "forge"


def _provide_setup_python(agent):
    action, tools = agent.folder / "setup-python", agent.folder / "tools"
    write_files(action, javascript_action("setup-python", {"python-version": ""}))
    for python in PYTHONS:
        files = {f"x64/bin/python{python}": STAND_IN, "x64.complete": ""}
        write_files(tools / "Python" / f"{python}.1", files)
    overrides = {"actions/setup-python": str(action)}
    agent.configure(actions={"overrides": overrides, "tool_cache": str(tools)})


def _ubuntu(engine):
    """For GitHub's own image. Its git finds huggingface/transformers on its disk."""
    setup = """
        git config --system url./srv/.insteadOf https://github.com/huggingface/
        git init --quiet --initial-branch=main /srv/transformers
        git -C /srv/transformers -c user.name=Test -c user.email=test@example.invalid \
            commit --quiet --allow-empty --message=Begin
    """
    return recording_image(engine, "ubuntu", ["python", "apt", "apt-get"], setup=setup)
