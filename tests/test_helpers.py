"""The tests' own processes cannot hang the suite."""

import subprocess
from pathlib import Path

import psutil
import pytest
from helpers import execute, wait_until


def test_a_command_that_hangs_is_killed_with_its_children():
    def child_is_dead():
        try:
            return psutil.Process(int(Path("child").read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with pytest.raises(subprocess.TimeoutExpired):
        execute(["sh", "-c", "sleep 600 & echo $! > child; wait"], timeout=2)
    wait_until(child_is_dead)
