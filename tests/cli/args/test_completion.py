"""Completion in real shells, set up with the lines that the manual gives."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from profd.config import daemon_is_up
from tests.support.site import PATIENCE_S, ROOT, eventually

SHELLS = {
    "bash": (["--norc", "--noprofile", "-i"], ""),
    "zsh": (["-f", "-i"], "autoload compinit; compinit -uD; "),
    "fish": (["--no-config", "-c"], ""),
}


class Shell:
    def __init__(self, name, site):
        self._name, (flags, first) = name, SHELLS[name]
        self._command = [shutil.which(name) or pytest.skip(f"{name} is not installed"), *flags]
        row = re.search(rf"^\| {name}.*`(.*)` \|$", (ROOT / "docs/api.md").read_text(), re.M)
        self._setup = first + row[1].replace("\\|", "|")
        path = os.pathsep.join((str(Path(sys.executable).parent), site.env["PATH"]))
        env = {**site.env, "PATH": path, "HOME": str(site.root), "TERM": "dumb"}
        self._options = {"env": env, "cwd": site.root}

    def complete(self, line):
        """The line's last word, after Tab is pressed."""
        if self._name == "fish":
            script = f"{self._setup}; complete -C '{line}'"
            offered = subprocess.check_output([*self._command, script], text=True, **self._options)
            return offered.partition("\t")[0].strip() or line.split()[-1]
        terminal, shell_end = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), shell_end)
        command = ["setsid", "--ctty", *self._command]
        with subprocess.Popen(command, **streams, **self._options) as shell:
            os.close(shell_end)
            try:
                os.write(terminal, f"{self._setup}; PS1=ready$((1 + 1))\n".encode())
                _read_until(terminal, "ready2")
                # Ctrl-A goes to the start of the line, to have it printed instead of run.
                os.write(terminal, f"{line}\t\x01printf '<%s>' \x05 END\n".encode())
                return _read_until(terminal, r"<([^<>]*)><END>")[1]
            finally:
                shell.kill()
                os.close(terminal)


def _read_until(terminal, pattern):
    shown = ""
    while not (found := re.search(pattern, shown)):
        assert select.select([terminal], [], [], PATIENCE_S)[0], shown
        shown += os.read(terminal, 4096).decode(errors="replace")
    return found


@pytest.mark.parametrize("name", SHELLS)
def test_tab_completes_commands_ids_formats_files_and_pids(site, name):
    shell = Shell(name, site)
    shutil.copytree(ROOT / "tests/data/store", site.settings.store)
    (site.root / "mine.json").touch()
    assert shell.complete("profctl summ") == "summary"
    assert shell.complete("profctl summary 9d") == "9d67b35c"
    assert shell.complete("profctl diff last mi") == "mine.json"
    assert shell.complete("profctl export last --format spe") == "speedscope"
    assert shell.complete("profctl trigger --pid 1") == "1"
    assert not daemon_is_up(site.settings)

    assert site.client.processes() == []
    job = site.start([sys.executable, "-c", "import profd.agent.auto; input()"])
    eventually(site.client.processes)
    assert shell.complete(f"profctl trigger --pid {str(job.pid)[:-1]}") == str(job.pid)
