import sys
from pathlib import Path
from typing import NoReturn

import click

from stoker.cli.completion import complete_file
from stoker.cli.terminal import json_option, printable, show_json
from stoker.errors import InputError

_EXIT_STATUS = {"fault": 1, "not-a-log": 2}


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...", shell_complete=complete_file)
@click.option("--model", metavar="MODEL", help="Check this machine, and run the model briefly.")
@click.option(
    "--report",
    type=click.Path(path_type=Path),
    is_flag=False,
    flag_value=".",
    metavar="[PATH]",
    help="Check this machine, and write a file for a bug report.",
)
@click.option(
    "--compare", is_flag=True, help="Of two FILEs, a good run and a bad one, show what changed."
)
@json_option
def doctor(
    files: tuple[str, ...], model: str | None, report: Path | None, compare: bool, as_json: bool
) -> None:
    """Say why a model is slow or fails.

    Reads logs of Ollama, llama.cpp, nvidia-smi and programs that embed llama.cpp. A FILE of - is
    standard input. With no log, it checks this machine.
    """
    from stoker.cli.chat.piped import is_input_given
    from stoker.cli.doctor_views import show_diagnosis
    from stoker.doctor.diagnosis import diagnose
    from stoker.doctor.reading import STANDARD_INPUT, read_log

    is_checkup = model is not None or report is not None
    if files and is_checkup:
        raise InputError("--model and --report check this machine. Leave out them, or the FILE.")
    if files.count(STANDARD_INPUT) > 1:
        raise InputError("Standard input can be read only once. Name a file for the other log.")
    if compare:
        _compare(files, as_json)
    if files or (not is_checkup and is_input_given()):
        logs = {path: read_log(path) for path in files or [STANDARD_INPUT]}
        if any(logs.values()):
            for path in (path for path, runs in logs.items() if not runs):
                click.echo(printable(f"{path} is not a log, and was left out."), err=True)
        diagnosis = diagnose([run for runs in logs.values() for run in runs])
    else:
        from stoker.cli.checkup import check_up

        diagnosis = check_up(model, report)
    (show_json if as_json else show_diagnosis)(diagnosis)
    sys.exit(_EXIT_STATUS.get(diagnosis.verdict, 0))


def _compare(files: tuple[str, ...], as_json: bool) -> NoReturn:
    from stoker.cli.doctor_views import show_comparison
    from stoker.doctor.diagnosis import compare
    from stoker.doctor.reading import read_log

    if len(files) != 2:
        raise InputError(
            "--compare needs two logs, as in `stoker doctor --compare good.log bad.log`."
        )
    before, after = map(read_log, files)
    if not (before and after):
        path = files[1] if before else files[0]
        raise InputError(f"{path} is not a log of Ollama, llama.cpp or nvidia-smi. Name another.")
    comparison = compare(before, after)
    (show_json if as_json else show_comparison)(comparison)
    sys.exit(_EXIT_STATUS.get(comparison.verdict, 0))
