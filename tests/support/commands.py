import os
import subprocess
import sys

STOKER = [sys.executable, "-m", "stoker"]


def stoker(*args, status=0, env=None, input="", timeout=300, cwd=None):
    """Runs the real command, and checks its exit status and that it shows no traceback."""
    result = subprocess.run(
        [*STOKER, *map(str, args)],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result
