import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from agent.cli.lint import lint
from agent.workflow.lint import MAX_CALL_DEPTH
from tests.support.workflows import with_job


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    (tmp_path / ".github" / "workflows").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)


def write(name, text):
    file = Path(".github/workflows", name)
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)
    return str(file)


def calling(name):
    return with_job(f"uses: ./.github/workflows/{name}").replace("push", "workflow_call")


def run(*arguments):
    result = CliRunner().invoke(lint, arguments, catch_exceptions=False, color=True)
    return result.exit_code, result.stdout


def test_a_clean_file():
    assert run(write("ci.yml", with_job("runs-on: gpu"))) == (0, "1 file, 0 errors, 0 warnings\n")


def test_warnings_alone_pass():
    status, output = run(write("ci.yml", with_job("runs-on: windows-2022")))
    assert status == 0
    assert output.startswith(".github/workflows/ci.yml:4:14: warning: Hosts run Linux")


def test_every_file_is_checked_and_errors_exit_2():
    bad = write("ci.yml", with_job("runs-on: gpu\nstep: []"))
    assert run("absent.yml", bad) == (
        2,
        f"{bad}:5:5: error: The key 'step' is not known in 'test'. Did you mean 'steps'?\n"
        "absent.yml:1:1: error: The file cannot be read: No such file or directory.\n"
        "2 files, 2 errors, 0 warnings\n",
    )


def test_json():
    file = write("ci.yml", "on: push\n")
    status, output = run("--json", file)
    message = "The key 'jobs' is missing from the file."
    assert status == 2
    assert json.loads(output) == [
        {"file": file, "line": 1, "column": 1, "severity": "error", "message": message}
    ]


def test_an_action_is_known_by_its_name_outside_the_workflows_folder():
    action = "runs: {using: node20, main: a.js}"
    assert run(write("setup/action.yaml", action))[0] == 0
    assert run(write("action.yml", action))[0] == 2


def test_a_call_is_checked_against_the_file_on_disk_from_any_folder(monkeypatch):
    inputs = "{workflow_call: {inputs: {chip: {type: string, required: true}}}}"
    write("callee.yml", with_job("runs-on: gpu").replace("push", inputs))
    write("ci.yml", calling("callee.yml"))
    monkeypatch.chdir(".github/workflows")
    status, output = run("ci.yml")
    assert status == 2
    assert output.startswith("ci.yml:4:11: error: The called workflow requires the input 'chip'.")


def test_a_callees_errors_are_reported_once():
    callee = write("callee.yml", "on: workflow_call\n")
    _, output = run(write("ci.yml", calling("callee.yml")), callee)
    assert output.startswith(f"{callee}:1:1: error:")
    assert output.endswith("1 error, 0 warnings\n")


@pytest.mark.parametrize(
    ("callee", "message"), [("absent.yml", "There is no workflow"), ("ci.yml", "in a circle")]
)
def test_a_call_that_leads_nowhere(callee, message):
    status, output = run(write("ci.yml", calling(callee)))
    assert status == 2
    assert message in output


def test_the_depth_of_calls():
    files = [write(f"{n}.yml", calling(f"{n + 1}.yml")) for n in range(MAX_CALL_DEPTH)]
    write(f"{MAX_CALL_DEPTH}.yml", with_job("runs-on: x").replace("push", "workflow_call"))
    assert run(files[1])[0] == 0
    assert "nested over" in run(files[0])[1]


def test_users_text_cannot_steer_the_terminal():
    source = with_job('runs-on: x\n"\\e[2J": 1\nif: "\\e[31m\\u202e"')
    _, output = run(write("\x1b[1m\n.yml", source))
    assert len(output.splitlines()) == 3
    assert output.replace("\n", "").isprintable()


def test_it_imports_nothing_heavy():
    code = "import sys, agent.cli.lint; print(*sys.modules)"
    root = Path(__file__).parents[2]
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).split()
    assert not {"aiohttp", "asyncio", "pydantic", "rich"} & set(modules)
