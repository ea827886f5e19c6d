import sys

import click

from stoker.cli.terminal import json_option, show_json
from stoker.errors import InputError

_EXIT_STATUS = {"fault": 1, "not-a-log": 2}


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@json_option
def doctor(files: tuple[str, ...], as_json: bool) -> None:
    """Say why a model is slow or fails.

    Reads logs of Ollama, llama.cpp, nvidia-smi and programs that embed llama.cpp. A FILE of - is
    standard input.
    """
    from stoker.cli.doctor_views import show_diagnosis
    from stoker.diagnose.diagnosis import diagnose
    from stoker.doctor.log_files import STANDARD_INPUT, read_log

    if not files and sys.stdin.isatty():
        raise InputError("Name a log, as in `stoker doctor server.log`.")
    diagnosis = diagnose([run for path in files or [STANDARD_INPUT] for run in read_log(path)])
    (show_json if as_json else show_diagnosis)(diagnosis)
    sys.exit(_EXIT_STATUS.get(diagnosis.verdict, 0))
