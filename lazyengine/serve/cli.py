"""The `lazyengine` command. It imports neither torch nor Gradio until a command needs them."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from lazyengine.testing._records import Policy
from lazyengine.testing._space import run_in_foreground

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@cli.callback()
def _group() -> None:
    """An LLM inference engine for GPUs that come and go."""


@cli.command()
def serve(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL...", help="Hub ids or folders.", show_default=False)
    ] = None,
    model: Annotated[list[str] | None, typer.Option(metavar="MODEL", help="A further model.")] = None,
    host: Annotated[str, typer.Option(envvar="GRADIO_SERVER_NAME", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="GRADIO_SERVER_PORT", min=1, max=65535)] = 8000,
    dtype: Annotated[str, typer.Option(help="auto, bfloat16, float16 or float32.")] = "auto",
    max_model_len: Annotated[int | None, typer.Option(help="Tokens of a prompt and its answer.")] = None,
    gpu_memory_utilization: Annotated[float, typer.Option(help="Each model's cap on GPU memory.")] = 0.9,
    enforce_eager: Annotated[bool, typer.Option("--enforce-eager", help="Use no CUDA graphs.")] = False,
    served_model_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A model's name in the API. Once for each.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", envvar="LAZYENGINE_API_KEY", help="Require this key. May be repeated."),
    ] = None,
    quantization: Annotated[str | None, typer.Option(help="Passed on to LLM.")] = None,
) -> None:
    """Serve the chat at / and OpenAI's API beside it."""
    sources = [*(models or ()), *(model or ())]
    names = served_model_name or sources
    if not sources:
        raise typer.BadParameter("Name a model, such as Qwen/Qwen3-4B-Instruct-2507.")
    if len(names) != len(sources) or len(set(names)) < len(names) or not all(names):
        raise typer.BadParameter("Give each model one --served-model-name of its own.")
    # A variable that is set to nothing is a key that went missing, and must not open the server.
    keys = api_key or ([""] if "LAZYENGINE_API_KEY" in os.environ else [])
    if not all(key.strip() for key in keys):
        raise typer.BadParameter("The API key is empty.")
    options = {
        "dtype": dtype,
        "max_model_len": max_model_len,
        "gpu_memory_utilization": gpu_memory_utilization,
        "enforce_eager": enforce_eager,
        "quantization": quantization,
    }
    _serve(dict(zip(names, sources, strict=True)), options, host, port, keys)


def _serve(sources: dict[str, str], options: dict[str, Any], host: str, port: int, keys: list[str]) -> None:
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from starlette.middleware import Middleware

    from lazyengine import LLM, LazyEngineError, launch
    from lazyengine.serve.guards import RequireKey

    try:
        llms = [LLM(source, **options) for source in sources.values()]
        for name, llm in zip(sources, llms, strict=True):
            llm._model_name = name
        guards = [Middleware(RequireKey, keys=keys)] if keys else []
        launch(llms, server_name=host, server_port=port, share=False, app_kwargs={"middleware": guards})
    except LazyEngineError as error:
        raise _failure(str(error)) from None
    except OSError as error:
        if "empty port" not in str(error):
            raise
        raise _failure(f"Cannot listen on {host}:{port}. Choose another --port or --host.") from None


@cli.command()
def new_space(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder, or one with your own app.py.")],
    model: Annotated[str | None, typer.Option(metavar="ID", help="The Hub id for a new app.py.")] = None,
    requirement: Annotated[
        str | None, typer.Option(metavar="URL", help="Install the engine from here, and copy none in.")
    ] = None,
) -> None:
    """Write a ZeroGPU Space that is ready to upload."""
    from lazyengine.serve.new_space import upload_commands, write_space

    try:
        write_space(folder, model, requirement)
    except (ValueError, OSError) as error:
        raise _failure(str(error)) from None
    typer.echo("The Space is ready. After 'hf auth login', upload it with your name for YOUR_NAME:\n")
    for command in upload_commands(folder):
        typer.echo(f"  {command}")


def _failure(message: str) -> typer.Exit:
    typer.echo(f"Error: {message}", err=True)
    return typer.Exit(1)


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
