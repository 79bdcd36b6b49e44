import shlex

import pytest

from tierflow.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a subcommand in a new folder, and returns its status and its output."""
    monkeypatch.chdir(tmp_path)

    def run(words):
        capsys.readouterr()
        try:
            status = main(shlex.split(words))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run
