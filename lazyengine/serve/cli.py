"""The `lazyengine` command. It imports neither torch nor Gradio until a command needs them."""

from pathlib import Path
from typing import Annotated

import typer

from lazyengine.testing._records import Policy
from lazyengine.testing._space import run_in_foreground

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@cli.callback()
def _group() -> None:
    """An LLM inference engine for GPUs that come and go."""


@cli.command()
def simulate(
    app: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The Space's script.")],
    cold: Annotated[bool, typer.Option("--cold", help="Fork a fresh worker for every call.")] = False,
    slots: Annotated[
        int | None, typer.Option(metavar="N", help="Leases held at once. Further calls queue.")
    ] = None,
    quota: Annotated[float | None, typer.Option(metavar="S", help="GPU seconds for each visitor.")] = None,
    token_lifetime: Annotated[
        float | None, typer.Option(metavar="S", help="Seconds until a request's token expires.")
    ] = None,
    kill_after: Annotated[
        float | None, typer.Option(metavar="S", help="Kill every worker this long into its lease.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Serve here. 0 takes any free port.")
    ] = None,
) -> None:
    """Run a Space as ZeroGPU would, with or without a GPU, and print each lease."""
    try:
        policy = Policy(cold, slots, quota, token_lifetime, kill_after)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    raise typer.Exit(run_in_foreground(app, policy, port))


def main() -> None:
    cli(prog_name="lazyengine")
