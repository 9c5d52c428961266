"""Describes what programs may rely on, a fact a line.

`released.txt` holds the facts of every release so far. To add this tree's to it:

    python -m tests.release.surface
"""

import ast
import dataclasses
import importlib
import inspect
import re
import tempfile
import textwrap
from pathlib import Path

import typer

import lazyengine
import lazyengine.testing
import lazyengine.transformers
from lazyengine import LLM, sampling_params
from lazyengine.cli import main as cli
from lazyengine.frontend import engine_args, engine_client, speculative_args
from lazyengine.serve.api import fields, pooling, requests
from lazyengine.serve.api.app import build_api
from lazyengine.serve.api.messages.request import MessagesRequest
from lazyengine.serve.api.responses.request import ResponsesRequest
from lazyengine.transformers import _loading, _model, _peft, _settings
from tests.support.tiny import save_tiny

RECORD = Path(__file__).with_name("released.txt")
ROOT = Path(__file__).parents[2]

_BODIES = {
    "/v1/chat/completions": requests.ChatRequest,
    "/v1/completions": requests.CompletionRequest,
    "/v1/embeddings": pooling.EmbeddingsRequest,
    "/v1/rerank": pooling.RerankRequest,
    "/tokenize with messages": requests.TokenizeMessages,
    "/tokenize with a prompt": requests.TokenizePrompt,
    "/detokenize": requests.Detokenize,
}
# These also take a chat's further fields.
_TRANSLATED = {"/v1/responses": ResponsesRequest, "/v1/messages": MessagesRequest}
_VARIABLE = re.compile(r"LAZYENGINE_[A-Z_]+|GRADIO_SERVER_[A-Z]+|RAY_ADDRESS|MODEL_ID")


def recorded():
    return set(RECORD.read_text(encoding="utf-8").splitlines())


def breaks(released, present):
    """What a program that was written against the `released` facts would now stumble over."""
    gone = {fact for fact in released - present if " requires " not in fact}
    owners = {fact.removesuffix(" exists") for fact in released}
    demands = {fact for fact in present - released if fact.partition(" requires ")[0] in owners}
    return sorted(gone | demands)


def python_facts():
    for package in (lazyengine, lazyengine.testing, lazyengine.transformers):
        for name in package.__all__:
            value = getattr(package, name)
            yield f"{package.__name__} exports {name}"
            yield from _class_facts(name, value) if inspect.isclass(value) else _function_facts(name, value)


def changed_import_facts():
    """What `from_pretrained` returns has no public name, nor do its keywords show in a signature."""
    owner = "A model of lazyengine.transformers"
    for name in vars(_model.EngineModel):
        if not name.startswith("_"):
            yield f"{owner} has {name}"
    tables = {
        "from_pretrained": (*_loading._KNOWN, *_loading._OTHERS.ignored, *_loading._OTHERS.unsupported),
        "generate": (*_settings.HONOURED, *_settings.OTHERS.ignored, *_settings.OTHERS.unsupported),
        "load_adapter": (*_peft._KNOWN, *_peft._OTHERS.ignored, *_peft._OTHERS.unsupported),
    }
    for method, names in tables.items():
        yield from (f"{method} of lazyengine.transformers accepts {name}" for name in names)


def import_path_facts():
    """The modules that a release defined its names in, where a program or a pickle may look for them."""
    homes = {
        "errors": ("InvalidRequest", "LazyEngineError", "LeaseLost", "LeaseRefused", "OutOfMemory"),
        "llm": ("LLM",),
        "outputs": ("Chunk", "CompletionOutput", "LeaseReport", "Logprob", "RequestOutput"),
        "sampling_params": ("SamplingParams",),
        "serve.chat": ("chat_fn", "chat_interface"),
        "serve.launch": ("launch",),
        "structured_outputs": ("StructuredOutputsParams",),
    }
    for home, names in homes.items():
        module = importlib.import_module(f"lazyengine.{home}")
        for name in names:
            if getattr(module, name, None) is getattr(lazyengine, name):
                yield f"{module.__name__} exports {name}"


def keyword_facts():
    """Keywords that no signature shows, among them those of vLLM's that are let through."""
    tables = {
        "LLM": {*engine_args._IGNORED, *engine_args._UNSUPPORTED},
        "LLM.stream": engine_client.TEMPLATE_OPTIONS,
        "SamplingParams": {
            *sampling_params._CHECKS,  # one that was only tolerated may have become a field
            *sampling_params._OTHERS.ignored,
            *sampling_params._OTHERS.unsupported,
        },
        "speculative_config": speculative_args._NUMBERS,
    }
    for owner, names in tables.items():
        yield from (f"{owner} accepts {name}" for name in names)


def command_facts():
    for name, command in typer.main.get_command(cli.cli).commands.items():
        owner = f"lazyengine {name}"
        yield f"{owner} exists"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for parameter in command.params:
            if parameter in arguments:
                spellings = [f"argument {arguments.index(parameter)}"]
            else:
                spellings = [*parameter.opts, *parameter.secondary_opts]
            yield from (f"{owner} takes {spelling}" for spelling in spellings)
            if parameter.required:
                yield f"{owner} requires {spellings[0]}"
            if parameter.envvar:
                yield f"{owner} reads {spellings[0]} from {parameter.envvar}"


def http_facts(engine):
    for route in build_api([engine]).routes:
        yield from (f"HTTP serves {method} {route.path}" for method in route.methods)
    for route, body in _BODIES.items():
        yield f"{route} exists"
        yield from (f"{route} takes {name}" for name in body.known())
        yield from _required_fields(route, body)
    for route, body in _TRANSLATED.items():
        yield f"{route} exists"
        yield from (f"{route} takes {name}" for name in body.model_fields)
        yield from (f"{route} accepts {name}" for name in (*body.stateful, *body.ignored))
        yield from _required_fields(route, body)
    yield from (f"HTTP accepts {name}" for name in {*fields.IGNORED, *fields.UNSUPPORTED})


def gradio_facts(engine):
    """The endpoints that `gradio_client` and MCP reach on a launched chat."""
    demo = lazyengine.chat_interface(engine)
    lazyengine.launch(engine, demo, server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    try:
        yield from (f"MCP has the tool {name}" for name in demo.mcp_server_obj.tool_to_endpoint)
        for path, endpoint in demo.get_api_info()["named_endpoints"].items():
            for position, parameter in enumerate(endpoint["parameters"]):
                yield f"Gradio's {path} takes {parameter['parameter_name']} at {position}"
    finally:
        demo.close()


def ray_facts():
    from lazyengine.serve import ray_app
    from lazyengine.serve.ray.application import Arguments, ModelDeployment

    yield from _function_facts("lazyengine.serve.ray_app:build", ray_app.build)
    for owner, model in {"Ray's args": Arguments, "Ray's args.models": ModelDeployment}.items():
        yield f"{owner} exists"
        yield from (f"{owner} takes {name}" for name in model.model_fields)
        yield from _required_fields(owner, model)


def environment_facts():
    for path in [ROOT / "app.py", *(ROOT / "lazyengine").rglob("*.py")]:
        if "testing" in path.relative_to(ROOT).parts:  # the simulator sets variables for the engine to read
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and _VARIABLE.fullmatch(str(node.value)):
                yield f"The environment may hold {node.value}"


def facts(engine):
    """All but Ray's, which is an optional dependency."""
    parts = (
        python_facts,
        import_path_facts,
        keyword_facts,
        changed_import_facts,
        command_facts,
        environment_facts,
    )
    return {fact for part in parts for fact in part()} | {*http_facts(engine), *gradio_facts(engine)}


def _class_facts(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("lazyengine")]
    if issubclass(kind, Exception):
        yield from (f"{name} is caught as {base.__name__}" for parent in ours for base in parent.__bases__)
    if kind.__name__ not in ("Simulator", "Space"):  # only `simulate` and `run_space` make these
        yield from _function_facts(name, kind)
    attributes = (
        {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    )
    for base in ours:
        for member, value in vars(base).items():
            if inspect.isfunction(value):
                attributes |= _assigned_to_self(value)
                if not member.startswith("_") or member in ("__enter__", "__exit__"):
                    yield from _function_facts(f"{name}.{member}", getattr(kind, member), skip=1)
            elif isinstance(value, classmethod) and not member.startswith("_"):
                yield from _function_facts(f"{name}.{member}", getattr(kind, member))
            elif isinstance(value, property):
                attributes.add(member)
    yield from (f"{name} has {attribute}" for attribute in attributes if not attribute.startswith("_"))


def _assigned_to_self(method):
    if inspect.unwrap(method).__code__.co_filename.startswith("<"):  # a dataclass wrote it
        return set()
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
    targets = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {target.attr for target in targets if ast.unparse(target.value) == "self"}


def _function_facts(name, function, skip=0):
    yield f"{name} exists"
    for position, parameter in enumerate(list(inspect.signature(function).parameters.values())[skip:]):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name} takes further keywords"
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                yield f"{name} takes {parameter.name}="
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name} takes {parameter.name} at {position}"
            if parameter.default is parameter.empty:
                yield f"{name} requires {parameter.name}"


def _required_fields(owner, model):
    return (f"{owner} requires {name}" for name, field in model.model_fields.items() if field.is_required())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_tiny(Path(folder), tokenizer=True)
        known = recorded() | facts(LLM(folder)) | set(ray_facts())
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(known)), encoding="utf-8")
