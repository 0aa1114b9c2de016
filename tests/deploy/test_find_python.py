"""scripts/find_python.py, on made-up machines whose interpreters are shell scripts."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "find_python.py"


def executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def python(path, minor):
    return executable(path, f'echo 3 {minor} "{path}"')


@pytest.fixture
def find(tmp_path):
    """Run the script as if under Python 3.11, with only `tmp_path` to search."""
    old = python(tmp_path / "old" / "python3", 11)

    def run(itself=old, **env):
        launch = (
            f"import runpy, sys; sys.executable = {itself!r}; "
            f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
        )
        env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/missing:{tmp_path}/bin", **env}
        return subprocess.run(
            [sys.executable, "-c", launch],
            env=env,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )

    return run


def test_accepts_a_real_interpreter(find):
    pytest.importorskip("ensurepip")
    assert find(itself=sys.executable).stdout == f"{sys.executable}\n"


def test_python_variable_wins_over_a_preferred_version(find, tmp_path):
    python(tmp_path / "bin/python3.12", 12)
    chosen = python(tmp_path / "my pythons/python", 14)
    assert find(PYTHON=chosen).stdout == f"{chosen}\n"


def test_unsuitable_python_variable_is_reported_and_passed_over(find, tmp_path):
    good = python(tmp_path / "bin/python3.12", 12)
    result = find(PYTHON=python(tmp_path / "python", 9))
    assert result.stdout == f"{good}\n"
    assert "ignoring PYTHON=" in result.stderr


def test_looks_past_a_failing_shim_into_pyenv(find, tmp_path):
    executable(tmp_path / "bin/python3.12", "echo 'pyenv: command not found' >&2; exit 127")
    python(tmp_path / ".pyenv/versions/3.11.7/bin/python3", 11)
    good = python(tmp_path / ".pyenv/versions/3.12.1/bin/python3", 12)
    result = find()
    assert (result.stdout, result.stderr) == (f"{good}\n", "")


def test_prefers_a_proven_version_to_a_newer_one_found_earlier(find, tmp_path):
    newer = python(tmp_path / "bin/python3", 15)
    proven = python(tmp_path / "root/versions/3.13.0/bin/python3", 13)
    assert find().stdout == f"{newer}\n"
    assert find(PYENV_ROOT=str(tmp_path / "root")).stdout == f"{proven}\n"


def test_rejects_an_interpreter_without_ensurepip(find, tmp_path):
    executable(
        tmp_path / "bin/python3",
        f"""exec "{sys.executable}" -c "import sys; sys.modules['ensurepip'] = None; $3" """,
    )
    assert find().returncode == 1


@pytest.mark.parametrize("installed", [True, False])
def test_uv_installs_only_when_it_finds_nothing(find, tmp_path, installed):
    managed = python(tmp_path / "managed/python", 12)
    marker = tmp_path / "downloaded"
    found = "true" if installed else f'[ -e "{marker}" ]'
    executable(
        tmp_path / "bin/uv",
        f'case $2 in install) : > "{marker}";; find) {found} && echo "{managed}";; esac',
    )
    assert find().stdout == f"{managed}\n"
    assert marker.exists() != installed


def test_says_what_to_do_when_uv_cannot_download(find, tmp_path):
    executable(tmp_path / "bin/uv", "exit 2")
    result = find()
    assert (result.returncode, result.stdout) == (1, "")
    assert "found no Python 3.12 or later that has" in result.stderr
    assert "Traceback" not in result.stderr


def test_keeps_to_the_syntax_of_python_3_6():
    ast.parse(SCRIPT.read_text(), feature_version=(3, 6))
