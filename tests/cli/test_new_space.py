"""Folders from `new-space`, run under `lazyengine simulate` with only what their requirements install."""

import contextlib
import importlib.metadata
import json
import re
import shlex
import shutil
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError, ValidationError
from huggingface_hub import SpaceCard
from packaging.requirements import Requirement
from transformers import AutoTokenizer

from lazyengine import LLM, SamplingParams
from tests.support.fake_hub import FakeHub
from tests.support.new_space import NEEDS_INSTALLING, URL, contents, new_space, own_app
from tests.support.parrot import ANSWER
from tests.support.serving import HELLO, ROOT, Command, eventually, examples
from tests.support.tiny import LLAMA_8B, save_tiny
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_towers import TOWERS, save_seeing
from tests.support.tiny_vision import asking, picture

pytestmark = NEEDS_INSTALLING

MODEL = "Qwen/Qwen3-4B-Instruct-2507"
FROM_THE_HUB = ["gradio", "huggingface_hub", "spaces"]


@pytest.fixture(scope="module", autouse=True)
def publish(tmp_path_factory):
    """Puts a model's JSON files on a Hub that has no others, and returns its id."""
    root = tmp_path_factory.mktemp("hub")

    def put(name, **files):
        (root / name).mkdir()
        for file, content in files.items():
            (root / name / f"{file}.json").write_text(json.dumps(content))
        return f"me/{name}"

    with pytest.MonkeyPatch.context() as patch:
        FakeHub(root, patch)
        yield put


def installed_for(lines):
    """The distributions that pip would install for these requirements, in the versions that are here."""
    found, wanted = {}, [(Requirement(line), "") for line in lines]
    while wanted:
        requirement, parent_extra = wanted.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": parent_extra}):
            distribution = importlib.metadata.distribution(requirement.name)
            for extra in ("", *requirement.extras):
                if found.setdefault((distribution.name, extra), distribution) is distribution:
                    wanted += [(Requirement(line), extra) for line in distribution.requires or ()]
    return found.values()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spaces") / "my chat"
    assert new_space(folder, "--model", MODEL).exit_code == 0
    return folder


@pytest.fixture(scope="module")
def python(written, tmp_path_factory):
    """An environment of links to those packages alone. It has no lazyengine, and nothing for development."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home, "platbase": home}))
    for distribution in installed_for(
        [*FROM_THE_HUB, *(written / "requirements.txt").read_text().splitlines()]
    ):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            with contextlib.suppress(FileExistsError):
                (packages / name).symlink_to(distribution.locate_file(name))
    assert not [*packages.glob("*lazyengine*"), *packages.glob("openai*")]
    return home / "bin" / "python"


@pytest.fixture
def simulate(python, models, tmp_path):
    @contextlib.contextmanager
    def run(folder, leases, model=models / "parrot", **variables):
        env = dict.fromkeys(("MODEL_ID", "LEFT_MODEL"), str(model)) | variables
        env |= {"RIGHT_MODEL": str(models / "twin"), "PYTHONPATH": ""}
        where = {"python": python, "cwd": folder, "log": tmp_path / "log", "ready": r"http://[\d.]+:\d+"}
        with Command("simulate", "app.py", "--cold", "--port", 0, **where, **env) as command:
            with contextlib.closing(
                Client(command.ready[0], verbose=False, analytics_enabled=False)
            ) as client:
                yield client
            eventually(lambda: command.output().count(", done\n") >= leases)
        assert command.output().count("[zerogpu] lease") == leases
        assert "no visitor" not in command.output()
        assert "Traceback" not in command.output()

    return run


@pytest.fixture
def demo(written, tmp_path):
    def copy(name):
        folder = shutil.copytree(ROOT / "spaces_demo" / name, tmp_path / name)
        kept = {file: file.read_bytes() for file in (folder / "app.py", folder / "README.md")}
        assert new_space(folder).exit_code == 0
        assert {file: file.read_bytes() for file in kept} == kept
        assert (folder / "requirements.txt").read_text() == (written / "requirements.txt").read_text()
        check_card(folder)
        return folder

    return copy


def check_card(folder):
    card = SpaceCard.load(folder / "README.md").data
    assert (card.sdk, card.app_file) == ("gradio", "app.py")
    assert card.title
    assert card.python_version == "3.12"
    assert card.sdk_version.startswith("6.")
    assert card.models
    assert all(model in (folder / "app.py").read_text() for model in card.models)


def ask_the_api(client, **fields):
    response = httpx.post(
        f"{client.src.rstrip('/')}/v1/chat/completions", json={"messages": HELLO, **fields}, timeout=120
    )
    return response.json()["choices"][0]["message"]["content"]


def test_a_new_space_answers(written, simulate):
    check_card(written)
    with simulate(written, leases=2) as client:
        assert ANSWER in str(client.predict("Hi", api_name="/chat"))
        assert ask_the_api(client) == ANSWER
        version = httpx.get(f"{client.src.rstrip('/')}/version").json()
        assert version == {"version": importlib.metadata.version("lazyengine")}


def test_the_chat_demo_answers(demo, simulate):
    with simulate(demo("chat"), leases=1) as client:
        assert ANSWER in str(client.predict("Hi", api_name="/chat"))


def test_the_own_function_demo_answers_twice_in_one_lease(demo, simulate):
    with simulate(demo("own_function"), leases=1) as client:
        assert client.predict("Lighthouses", api_name="/write") == (ANSWER, ANSWER)


def test_the_two_models_demo_answers_on_both_sides(demo, simulate, models):
    with simulate(demo("two_models"), leases=3) as client:
        jobs = [client.submit("Hi", api_name=side) for side in ("/left", "/right")]
        assert [job.result() for job in jobs] == [ANSWER] * 2
        assert ask_the_api(client, model=str(models / "twin")) == ANSWER


def test_the_document_reader_reads_a_page_and_takes_no_lease_without_one(demo, simulate, tmp_path):
    recipe = TOWERS["qwen3.5"]
    save_seeing(
        model := tmp_path / "model", recipe._replace(text=recipe.text | {"max_position_embeddings": 200})
    )
    picture().save(page := tmp_path / "page.png")
    folder = demo("document_reader")
    transcribe = re.search(r'TRANSCRIBE = "(.*)"', (folder / "app.py").read_text())[1]
    with contextlib.closing(LLM(model, lease="inline")) as llm:
        chats = [asking(page, text) for text in (transcribe, "Who wrote it?")]
        expected = [output.outputs[0].text for output in llm.chat(chats, SamplingParams(temperature=0))]
    assert len({"", *expected}) == 3
    with simulate(folder, leases=2, model=model) as client:
        with pytest.raises(AppError, match="Upload a picture"):
            client.predict(None, "Who wrote it?", api_name="/read")
        questions = (" \n", "Who wrote it?")
        assert [client.predict(handle_file(page), each, api_name="/read") for each in questions] == expected


def test_the_comparison_answers_with_and_without_its_adapter_in_one_lease(demo, simulate, models, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(models / "parrot")
    base = save_tiny(model := tmp_path / "model", vocab_size=len(tokenizer), max_position_embeddings=24)
    tokenizer.save_pretrained(model)
    save_adapter(base, adapter := tmp_path / "adapter", spread=1)
    (model / "generation_config.json").write_text('{"do_sample": false}')
    with contextlib.closing(LLM(model, lease="inline", lora_modules={"mine": adapter})) as llm:
        expected = tuple(
            output.outputs[0].text for output in llm.chat([HELLO] * 2, lora_request=[None, "mine"])
        )
    assert len({"", *expected}) == 3
    with simulate(demo("adapter_comparison"), leases=1, model=model, ADAPTER_ID=str(adapter)) as client:
        assert client.predict(HELLO[0]["content"], api_name="/compare") == expected
        with pytest.raises(ValidationError, match="Shorten this to 20,000 characters"):
            client.predict("Why? " * 4001, api_name="/compare")


def test_the_document_app_finds_the_passage_and_answers_in_one_lease_a_turn(demo, simulate):
    facts = ["Cats sleep for most of the day.", "Berlin has 3.5 million inhabitants.", "Rye likes the cold."]
    documents = " \r\n\r\n".join([*facts, "Bees dance.", "Tin is soft."])
    with simulate(demo("document_qa"), leases=2) as client:
        with pytest.raises(AppError, match="Paste some documents"):
            client.predict(" \n", "Who?", api_name="/answer")
        with pytest.raises(AppError, match="question is over 2,000 characters"):
            client.predict(documents, "Who? " * 401, api_name="/answer")
        with pytest.raises(AppError, match="over 8,000 paragraphs"):
            client.predict("\n\n".join(map(str, range(9000))), "Who?", api_name="/answer")
        for question, fact in (
            ("How many people live in Berlin?", facts[1]),
            ("When do cats rest?", facts[0]),
        ):
            answer, sources = client.predict(documents, question, api_name="/answer")
            assert (answer, sources.splitlines()[0]) == (ANSWER, f"[1] {fact}")


def test_it_prints_what_the_manual_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, _, output = next(examples("publishing.md", "console")).partition("\n")
    assert new_space(*shlex.split(command)[3:]).stdout == output


def test_a_requirement_replaces_the_copy_and_an_authors_pins_stay(tmp_path):
    url = "git+https://example.com/lazyengine.git@v1"
    (tmp_path / "requirements.txt").write_text("# Mine\nTorch==2.9.0")
    assert new_space(tmp_path, "--model", MODEL, "--requirement", url).exit_code == 0
    assert (tmp_path / "requirements.txt").read_text() == f"# Mine\nTorch==2.9.0\n{url}\n"
    assert {file.name for file in tmp_path.iterdir()} == {"README.md", "app.py", "requirements.txt"}


def test_the_requirements_leave_out_what_the_hub_installs(written):
    names = {Requirement(line).name for line in (written / "requirements.txt").read_text().splitlines()}
    assert {"torch", "transformers"} < names
    assert not {name.replace("-", "_") for name in names} & {*FROM_THE_HUB, "ray", "pytest"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "Name the model"),
        (["--model", "./models/mine"], "no Hub id"),
        (["--model", 'a"); print("b'], "no Hub id"),
        (["--model", MODEL, "--requirement", "../engine"], "no https://"),
        (["--model", MODEL, "--requirement", "https://example.com/a.whl\nmore"], "no https://"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, flags, words):
    result = new_space(tmp_path / "space", *flags)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert words in result.output


def test_it_overwrites_nothing(written):
    assert "has an app.py" in new_space(written, "--model", MODEL).output
    assert "holds a copy of the engine" in new_space(written).output
    assert "is a file" in new_space(written / "app.py").output


def test_update_replaces_the_copy_and_nothing_else(written, tmp_path):
    folder = shutil.copytree(written, tmp_path / "space", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "lazyengine_notes.txt").write_text("Mine")
    fresh = contents(folder)
    (folder / "lazyengine" / "llm.py").rename(folder / "lazyengine" / "gone.py")
    next(folder.glob("*.dist-info")).rename(folder / "lazyengine-0.0.1.dist-info")
    result = new_space(folder, "--update")
    assert contents(folder) == fresh
    assert "--delete 'lazyengine-*.dist-info/*'" in result.stdout
    assert "repos create" not in result.stdout

    assert new_space(folder, "--update", "--requirement", URL).exit_code == 0
    assert [path.name for path in folder.glob("lazyengine*")] == ["lazyengine_notes.txt"]


def test_update_deletes_no_folder_that_it_did_not_make(tmp_path):
    (own_app(tmp_path) / "lazyengine").mkdir()
    assert "no copy that new-space made" in new_space(tmp_path, "--update").output
    assert (tmp_path / "lazyengine").is_dir()


@pytest.mark.parametrize(
    ("layers", "keywords"),
    [(32, ""), (128, ', quantization="fp8"'), (256, ', quantization="int4"')],
)
def test_a_new_app_gets_the_arguments_with_which_its_model_fits(publish, tmp_path, layers, keywords):
    model = publish(f"layers-{layers}", config=LLAMA_8B | {"num_hidden_layers": layers})
    result = new_space(tmp_path, "--model", model, "--requirement", URL)
    assert f'or "{model}"{keywords})' in (tmp_path / "app.py").read_text()
    assert (f"app.py passes{keywords[1:]}" in result.stderr) == bool(keywords)
    assert "torchvision" not in (tmp_path / "requirements.txt").read_text()


def test_a_rerankers_app_promises_no_chat(publish, tmp_path):
    config = LLAMA_8B | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    new_space(tmp_path, "--model", publish("reranker", config=config), "--requirement", URL)
    assert (tmp_path / "app.py").read_text().startswith('"""A reranker, at /v1/rerank.')


def test_a_model_that_can_never_fit_gets_no_space(publish, tmp_path):
    model = publish("huge", config=LLAMA_8B | {"intermediate_size": 1 << 19})
    result = new_space(tmp_path, "--model", model)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "Use a smaller model" in result.output


def test_a_model_that_cannot_be_read_gets_a_space_and_a_note(tmp_path):
    result = new_space(tmp_path, "--model", "me/private", "--requirement", URL)
    assert result.exit_code == 0
    assert "me/private was not checked" in result.stderr


@pytest.mark.parametrize(
    ("name", "files", "needed"),
    [
        ("old", {"preprocessor_config": {"image_processor_type": "Llama4ImageProcessorFast"}}, True),
        ("new", {"processor_config": {"image_processor": {"image_processor_type": "MyProcessor"}}}, True),
        ("video", {"video_preprocessor_config": {}}, True),
        ("pil", {"preprocessor_config": {"image_processor_type": "CLIPImageProcessorFast"}}, False),
    ],
)
def test_torchvision_is_added_where_pillow_will_not_do(publish, tmp_path, name, files, needed):
    model = publish(name, config=LLAMA_8B, **files)
    assert new_space(tmp_path / "new", "--model", model, "--requirement", URL).exit_code == 0
    assert new_space(own_app(tmp_path, card=f"models: [{model}]"), "--requirement", URL).exit_code == 0
    for folder in (tmp_path, tmp_path / "new"):
        assert ("torchvision" in (folder / "requirements.txt").read_text().split()) == needed
