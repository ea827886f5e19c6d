"""`stoker launch`: its options here, the table of agents in `agents`, and the work in `start`."""

import click

from stoker.cli.arguments import address_options, complete_model, locate

AGENT_NAMES = ("claude", "codex", "opencode", "qwen", "pi", "aider")


@click.command(short_help="Run a coding agent on a local model.")
@click.argument("agent", type=click.Choice(AGENT_NAMES, case_sensitive=False), metavar="AGENT")
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS...]")
@click.option(
    "--model",
    metavar="MODEL",
    shell_complete=complete_model,
    help="By default a model that calls tools: a loaded one, or else the newest.",
)
@click.option("--print", "only_prints", is_flag=True, help="Show the settings, and run nothing.")
@address_options
@click.pass_context
def launch(
    context: click.Context,
    agent: str,
    arguments: tuple[str, ...],
    model: str | None,
    only_prints: bool,
    host: str | None,
    port: int | None,
) -> None:
    """Run AGENT on MODEL: claude, codex, opencode, qwen, pi or aider.

    It uses the running server, or starts a private one until the agent ends. The agent's own
    configuration is not changed. ARGUMENTS go to the agent.
    """
    from stoker.cli.launch.start import print_settings, run_agent

    settings, remote = locate(host, port)
    act = print_settings if only_prints else run_agent
    context.exit(act(agent, arguments, model, settings, server_pulls=remote is not None))
