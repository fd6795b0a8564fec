"""Real git repositories, made without the developer's own configuration."""

import os
import subprocess

ENV = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "Test Author",
    "GIT_AUTHOR_EMAIL": "author@example.test",
    "GIT_COMMITTER_NAME": "Test Author",
    "GIT_COMMITTER_EMAIL": "author@example.test",
}


def git(folder, *arguments, check=True):
    command = ["git", "-C", folder, "-c", "protocol.file.allow=always", *arguments]
    done = subprocess.run(command, env=ENV, capture_output=True, check=False)
    assert not (check and done.returncode), done.stderr
    return os.fsdecode(done.stdout).rstrip("\n")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files, message="Change"):
    """Commits `files`, in a new repository if need be, and returns the commit."""
    if not (folder / ".git").exists():
        folder.mkdir(parents=True, exist_ok=True)
        git(folder, "init", "--initial-branch=main")
    write(folder, files)
    if files:
        git(folder, "add", "--", *files)
    git(folder, "commit", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")


def files_in(folder):
    """The files and links of a working tree, without what is in any `.git`."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    names = (path.relative_to(folder) for path in paths)
    return {str(name) for name in names if ".git" not in name.parts}


def unpack(archive, folder, tar=("tar",)):
    folder.mkdir()
    subprocess.run([*tar, "-x", "-C", folder], input=archive, check=True)
    return folder
