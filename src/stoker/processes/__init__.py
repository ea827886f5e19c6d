"""Child processes that never outlive stoker, even when it is killed with SIGKILL."""

import sys

if sys.platform == "win32":
    from stoker.processes.windows import Child
else:
    from stoker.processes.posix import Child

__all__ = ["Child"]
