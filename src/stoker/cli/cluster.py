import click

from stoker.cli.serve import EngineWordsCommand, configure, start_log
from stoker.errors import InputError

_OPTIONS = (
    ("--ray ADDRESS", "An existing Ray cluster: HOST:PORT, or auto. By default, a local one."),
    ("--nodes N", "By default, one on each Ray node that can take one."),
    ("--gpus N", "Use only Ray nodes that have so many GPUs, and reserve them."),
)
_MOST_LOCAL_NODES = 16
_MOST = 10_000


class _ClusterCommand(EngineWordsCommand):
    def option_rows(self) -> list[tuple[str, str]]:
        return [*_OPTIONS, *super().option_rows()]


@click.command(cls=_ClusterCommand, options_metavar="")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[-m MODEL] [FLAGS]...")
def cluster(words: tuple[str, ...]) -> None:
    """Serve from several machines at one address, on Ray Serve."""
    from stoker.cluster.gateway import require_ray, serve_cluster
    from stoker.cluster.wire import ClusterOptions
    from stoker.launch.preset.file import take_option

    rest, address = take_option(words, "--ray", "HOST:PORT")
    rest, nodes = take_option(rest, "--nodes", "2")
    rest, gpus = take_option(rest, "--gpus", "1")
    if gpus and not address:
        raise InputError("--gpus chooses among the nodes of an existing cluster. Give --ray too.")
    shape = ClusterOptions(
        address,
        _count("--nodes", nodes, 1, _MOST if address else _MOST_LOCAL_NODES) if nodes else None,
        _count("--gpus", gpus or "0", 0, _MOST),
    )
    require_ray(shape)
    config = configure(rest, is_serving=True)
    start_log(config)
    import uvloop

    uvloop.run(serve_cluster(config, shape))


def _count(flag: str, text: str, least: int, most: int) -> int:
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise InputError(f"{flag} is {text!r}. Give a whole number from {least} to {most}.")
    return int(text)
