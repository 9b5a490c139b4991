"""The entry point of `sandyard`: the list of commands, and how errors are printed."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from sandyard.cli.image import builds, promote
from sandyard.cli.stack import check, cost, doctor, egress, env, hosts, init, keys, local, secret, smoke, status, usage
from sandyard.cli.workspace import console, cp, diff, kill, port, replay, run, runs, shell, trace
from sandyard.cli.workspace.list import list_workspaces
from sandyard.client.errors import CliError

app = typer.Typer(
    help="Agent workspaces in your own AWS account.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="markdown",  # which wraps each paragraph of a docstring to the terminal's width
    pretty_exceptions_enable=False,
)
app.command()(init.init)
app.command()(check.check)
app.command()(doctor.doctor)
app.command()(cost.cost)
app.command()(smoke.smoke)
app.command()(env.env)
app.command()(status.status)
app.command()(hosts.hosts)
app.command()(console.console)
app.command()(run.run)
app.command()(shell.shell)
app.command("list")(list_workspaces)
app.command()(cp.cp)
app.command()(port.port)
app.command()(kill.kill)
app.command()(usage.usage)
app.command()(runs.runs)
app.command()(trace.trace)
app.command()(diff.diff)
app.command()(replay.replay)
builds.app.command()(promote.promote)
app.add_typer(builds.app, name="image")
app.add_typer(keys.app, name="key")
app.add_typer(secret.app, name="secret")
app.add_typer(egress.app, name="egress")
app.add_typer(local.app, name="local")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sandyard {version('sandyard')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command. An expected error is printed without a traceback, and exits with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for text that the locale cannot show, as stderr does
    try:
        app()
    except Exception as error:
        # Imported late: boto3 would double the time that `sandyard --help` takes.
        from sandyard.local.errors import CloudError
        from sandyard.spec.errors import ConfigError
        from sandyard.store.connect import STORE_ERRORS

        if not isinstance(error, (CliError, CloudError, ConfigError, *STORE_ERRORS)):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
