"""The `lazyengine` command. It imports neither torch nor Gradio until a command needs them."""

import enum
import os
import socket
from pathlib import Path
from typing import Annotated, Any

import typer

from lazyengine.cli import serve_args

cli = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # vLLM takes --max_model_len too.
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)


class _Size(enum.Enum):
    LARGE = "large"
    XLARGE = "xlarge"


def _engine(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Each engine", show_default=False, **settings)


def _lora(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="The first model's adapters", show_default=False, **settings)


def _ray(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Ray Serve", show_default=False, **settings)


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
    served_model_name: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A model's name in the API. Once for each.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", envvar="LAZYENGINE_API_KEY", help="Require this key. May be repeated."),
    ] = None,
    dtype: Annotated[str | None, _engine(help="auto, bfloat16, float16 or float32.")] = None,
    max_model_len: Annotated[
        str | None, _engine(metavar="N", help="Tokens of a prompt and its answer, as 8192 or 8K.")
    ] = None,
    gpu_memory_utilization: Annotated[float | None, _engine(help="A cap on its share of the GPU.")] = None,
    enforce_eager: Annotated[bool, _engine("--enforce-eager", help="Use no CUDA graphs.")] = False,
    quantization: Annotated[
        str | None, _engine("--quantization", "-q", help="fp8, int4 or nvfp4, applied while loading.")
    ] = None,
    speculative_config: Annotated[
        str | None,
        _engine(
            metavar="JSON",
            help='By default a model\'s own MTP head drafts, and with "null" nothing does. '
            '{"method": "ngram"} drafts by prompt lookup, and {"model": ID} with a Gemma 4 assistant.',
        ),
    ] = None,
    mm_processor_kwargs: Annotated[
        str | None, _engine(metavar="JSON", help="Options for the image processor.")
    ] = None,
    language_model_only: Annotated[
        bool, _engine("--language-model-only", help="Refuse images, and load no vision tower.")
    ] = False,
    revision: Annotated[str | None, _engine(help="A branch, tag or commit.")] = None,
    subfolder: Annotated[str | None, _engine(help="Where the files are, if not at the top.")] = None,
    tokenizer: Annotated[str | None, _engine(help="A Hub id or folder, if not the model's.")] = None,
    chat_template: Annotated[str | None, _engine(help="Jinja source, or a file of it.")] = None,
    trust_remote_code: Annotated[
        bool, _engine("--trust-remote-code", help="Allow the repository's own code.")
    ] = False,
    model_impl: Annotated[str | None, _engine(help="auto, native or transformers.")] = None,
    max_num_seqs: Annotated[int | None, _engine(help="Sequences that run at once.")] = None,
    enable_prefix_caching: Annotated[bool | None, _engine(help="Reuse KV blocks. On by default.")] = None,
    seed: Annotated[int | None, _engine(help="Makes the series of requests repeatable.")] = None,
    lease: Annotated[str | None, _engine(help="auto, process, inline or zerogpu.")] = None,
    idle_timeout: Annotated[
        float | None, _engine(metavar="S", help="Idle seconds after which it gives the GPU back.")
    ] = None,
    enable_lora: Annotated[bool, _lora("--enable-lora", help="Implied by --lora-modules.")] = False,
    lora_modules: Annotated[
        list[str] | None, _lora(metavar="NAME=PATH", help="Adapters, each served as a model of that name.")
    ] = None,
    max_lora_rank: Annotated[int | None, _lora(help="The highest rank of an adapter.")] = None,
    max_loras: Annotated[int | None, _lora(help="Adapters that run at once.")] = None,
    ray: Annotated[bool, _ray("--ray", help="Serve the API alone, from Ray Serve replicas.")] = False,
    num_gpus: Annotated[float | None, _ray(min=0, max=1, help="Each replica's share of a GPU.")] = None,
    replicas: Annotated[int | None, _ray(min=1, help="Replicas of each model.")] = None,
    min_replicas: Annotated[int | None, _ray(min=0, help="Scale between this and --replicas.")] = None,
) -> None:
    """Serve the chat at / and OpenAI's and Anthropic's APIs beside it."""
    models, modules = serve_args.read_lora_modules(models or [], lora_modules or [])
    sources = serve_args.by_name([*models, *(model or ())], served_model_name)
    # An empty LAZYENGINE_API_KEY is a key that went missing, and must not leave the server unprotected.
    keys = [key.strip() for key in api_key or ([""] if "LAZYENGINE_API_KEY" in os.environ else [])]
    if not all(keys):
        raise typer.BadParameter("The API key is empty.")
    options = _given(
        dtype=dtype,
        max_model_len=max_model_len and serve_args.read_count(max_model_len),
        gpu_memory_utilization=gpu_memory_utilization,
        enforce_eager=enforce_eager or None,
        quantization=quantization,
        speculative_config=speculative_config,
        mm_processor_kwargs=mm_processor_kwargs
        and serve_args.read_json("--mm-processor-kwargs", mm_processor_kwargs),
        language_model_only=language_model_only or None,
        revision=revision,
        subfolder=subfolder,
        tokenizer=tokenizer,
        chat_template=chat_template,
        trust_remote_code=trust_remote_code or None,
        model_impl=model_impl,
        max_num_seqs=max_num_seqs,
        enable_prefix_caching=enable_prefix_caching,
        seed=seed,
        lease=lease,
        idle_timeout=idle_timeout,
        enable_lora=enable_lora or None,
        lora_modules=modules or None,
        max_lora_rank=max_lora_rank,
        max_loras=max_loras,
    )
    scale = _given(num_gpus=num_gpus, replicas=replicas, min_replicas=min_replicas)
    if scale and not ray:
        raise typer.BadParameter(f"--{min(scale).replace('_', '-')} needs --ray.")
    if (min_replicas or 0) > (replicas or 1):
        raise typer.BadParameter("--min-replicas is more than --replicas, which is the most that may run.")
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not (ray and os.environ.get("RAY_ADDRESS")):  # that cluster's proxies may be listening already
        _check_address(host, port)
    if ray:
        described = [
            {"model": sources[name], "name": name, "engine": own, **scale}
            for name, own in serve_args.options_by_model(sources, options).items()
        ]
        _serve_on_ray(described, host, port, keys)
    else:
        _serve(sources, options, host, port, keys)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _check_address(host: str, port: int) -> None:
    """Fails now, and not after the minutes that loading can take."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        raise _failure(f"Cannot listen: {error.strerror}. Choose another --port or --host.") from None


def _serve(sources: dict[str, str], options: dict[str, Any], host: str, port: int, keys: list[str]) -> None:
    from starlette.middleware import Middleware

    from lazyengine import LLM, LazyEngineError, launch
    from lazyengine.llm import client_of
    from lazyengine.serve.api.middleware import RequireKey

    host = f"[{host.strip('[]')}]" if ":" in host else host  # Gradio puts it in a URL
    try:
        llms = [
            LLM(sources[name], **own) for name, own in serve_args.options_by_model(sources, options).items()
        ]
        for name, llm in zip(sources, llms, strict=True):
            client_of(llm).name = name
        middleware = [Middleware(RequireKey, keys=keys)] if keys else []
        names = [variant.name for llm in llms for variant in client_of(llm).variants()]
        typer.echo(f"* OpenAI's API: http://{host}:{port}/v1, with {', '.join(names)}")
        launch(llms, server_name=host, server_port=port, share=False, app_kwargs={"middleware": middleware})
    except LazyEngineError as error:
        raise _failure(str(error)) from None


def _serve_on_ray(models: list[dict[str, Any]], host: str, port: int, keys: list[str]) -> None:
    from lazyengine.serve.ray import cluster

    try:
        cluster.run(models, keys, host, port)
    except cluster.CannotServe as error:
        raise _failure(str(error)) from None


@cli.command()
def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A Hub id or a folder.", show_default=False)
    ] = None,
    quantization: Annotated[
        str | None, typer.Option("--quantization", "-q", help="Judge the model in fp8, int4 or nvfp4.")
    ] = None,
    size: Annotated[
        _Size | None,
        typer.Option(case_sensitive=False, help="Judge the model for ZeroGPU's GPU of this size."),
    ] = None,
    run: Annotated[
        bool, typer.Option("--run", help="Also check the kernels on the GPU, and time a lease.")
    ] = False,
) -> None:
    """Describe this machine, and say whether a model fits. Paste it into a bug report."""
    if size is not None and model is None:
        raise typer.BadParameter("--size judges a model. Name one, such as Qwen/Qwen3-8B.")
    from lazyengine.cli.doctor import report

    typer.echo(report(model, quantization, size and size.value))
    if run:
        from lazyengine.cli.self_check.report import SelfCheck

        text, passed = SelfCheck().run()
        typer.echo(text)
        raise typer.Exit(0 if passed else 1)


@cli.command()
def new_space(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder, or one with your own app.py.")],
    model: Annotated[str | None, typer.Option(metavar="ID", help="The Hub id for a new app.py.")] = None,
    requirement: Annotated[
        str | None, typer.Option(metavar="URL", help="Install the engine from here, and copy none in.")
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Replace the folder's copy of the engine.")
    ] = False,
) -> None:
    """Write a ZeroGPU Space that is ready to upload."""
    from lazyengine.cli.new_space import upload_commands, write_space

    try:
        notes = write_space(folder, model, requirement, update)
    except (ValueError, OSError) as error:
        raise _failure(str(error)) from None
    for note in notes:
        typer.echo(f"Note: {note}", err=True)
    typer.echo("The Space is ready. After 'hf auth login', upload it with your name for YOUR_NAME:\n")
    for command in upload_commands(folder, update):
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
    max_duration: Annotated[
        float | None, typer.Option(metavar="S", help="Refuse a call that asks for more seconds of quota.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Serve here. 0 takes any free port.")
    ] = None,
) -> None:
    """Run a Space as ZeroGPU would, with or without a GPU, and print each lease."""
    from lazyengine.testing._records import Policy
    from lazyengine.testing._space import run_in_foreground

    try:
        policy = Policy(cold, slots, quota, token_lifetime, kill_after, max_duration)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    raise typer.Exit(run_in_foreground(app, policy, port))


def main() -> None:
    cli(prog_name="lazyengine")
