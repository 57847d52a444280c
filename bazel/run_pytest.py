"""The main program of every Bazel test: pytest, with the target's arguments."""

import os
import sys

import pytest

if __name__ == "__main__":  # a process that a test spawns imports this file
    status = pytest.main([*sys.argv[1:], f"--junitxml={os.environ['XML_OUTPUT_FILE']}"])
    # Every folder has a slow target, but not every folder has slow tests.
    is_empty = status == pytest.ExitCode.NO_TESTS_COLLECTED and "slow" in sys.argv
    sys.exit(0 if is_empty else status)
