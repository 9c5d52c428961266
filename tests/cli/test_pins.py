"""What `new-space` makes of an author's own requirements and front matter."""

import pytest
from huggingface_hub import SpaceCard
from packaging.requirements import Requirement

from tests.support.new_space import NEEDS_INSTALLING, URL, contents, new_space, own_app

pytestmark = NEEDS_INSTALLING


@pytest.mark.parametrize(
    ("requirements", "card", "encoding", "named"),
    [
        ("transformers==4.57.1", None, "utf-8", ["transformers==4.57.1 in", "needs transformers>=5.17"]),
        (" Transformers[torch] < 5  # old\r\nmcp>=2", None, "utf-8-sig", ["Transformers[torch]<5", "mcp>=2"]),
        ("torch==2.5.1+cu121 \\\r\n  --hash=sha256:0\r\n", None, "utf-16", ["torch==2.5.1+cu121 in"]),
        ("triton~=3.1.0; sys_platform == 'linux'", None, "utf-8", ["triton~=3.1.0 in"]),
        ("", "sdk_version: 5.49.1\r\npython_version: 3.9", "utf-8", ["sdk_version: 5.49.1", "version: 3.9"]),
        (
            "git+https://example.com/a/transformers.git@v4.49.0-Gemma-3",
            None,
            "utf-8",
            ["transformers==4.49.0"],
        ),
        ("mcp @ git+https://example.com/a/python-sdk@1.2#egg=mcp", None, "utf-8", ["mcp==1.2 in"]),
        ("https://example.com/a/transformers/archive/refs/tags/v4.57.1.zip", None, "utf-8", ["==4.57.1 in"]),
        (
            "torch @ https://example.com/torch-2.4.0%2Bcu121-cp312-none-any.whl",
            None,
            "utf-8",
            ["torch==2.4.0"],
        ),
        (
            "torchvision==0.19.0\ntorchaudio<2.8",
            None,
            "utf-8",
            ["torchvision==0.19.0 in", "torchaudio<2.8 in"],
        ),
        ("sentence_transformers==3.0.1", None, "utf-8", ["needs sentence-transformers>=5.2"]),
        ("", "sdk: docker", "utf-8", ["sdk: docker"]),
        ("", "title: [", "utf-8", ["front matter"]),
        ("# café", None, "latin-1", ["Save it as UTF-8"]),
    ],
)
def test_it_names_each_pin_that_rules_the_engine_out(tmp_path, requirements, card, encoding, named):
    before = contents(own_app(tmp_path, requirements, card, encoding))
    result = new_space(tmp_path)
    assert (result.exit_code, contents(tmp_path)) == (1, before)
    assert [words for words in named if words not in result.output] == []


def test_it_reads_the_files_that_requirements_txt_names(tmp_path):
    (own_app(tmp_path, "-r base.txt  # shared\n-r missing.txt") / "base.txt").write_text("-c pins.txt")
    (tmp_path / "pins.txt").write_text("-r requirements.txt\ntransformers==4.57.1")
    result = new_space(tmp_path)
    assert result.exit_code == 1 and "transformers==4.57.1 in" in result.output


def test_a_constraint_or_another_systems_pin_settles_nothing(tmp_path):
    own = "-c pins.txt\ntransformers @ git+https://example.com/a/b@v4.49.0 ; sys_platform == 'darwin'"
    (own_app(tmp_path, own) / "pins.txt").write_text("llguidance==1.9.0")
    assert new_space(tmp_path).exit_code == 0
    added = (tmp_path / "requirements.txt").read_text().splitlines()[2:]
    assert {"llguidance", "transformers"} <= {Requirement(line).name for line in added}


def test_a_readme_without_front_matter_gains_it(tmp_path):
    (own_app(tmp_path) / "README.md").write_text("# My {app}\n\nIt is mine.\n")
    assert new_space(tmp_path, "--requirement", URL).exit_code == 0
    card = SpaceCard.load(tmp_path / "README.md")
    assert (card.data["sdk"], card.data["python_version"]) == ("gradio", "3.12")
    assert card.text == "\n# My {app}\n\nIt is mine.\n"


@pytest.mark.parametrize(
    ("requirements", "python"),
    [("", "3.12"), ("https://example.com/flash_attn-2.8.3-cp310-cp310-linux_x86_64.whl", "3.10")],
)
def test_front_matter_gains_the_keys_that_it_lacks(tmp_path, requirements, python):
    result = new_space(
        own_app(tmp_path, requirements, "license: mit\r\nsdk_version: 6.1.0"), "--requirement", URL
    )
    card = SpaceCard.load(tmp_path / "README.md")
    expected = {"license": "mit", "sdk_version": "6.1.0", "sdk": "gradio", "python_version": python}
    assert (card.data.to_dict(), card.text) == (expected, "Mine\n")
    assert f'has gained sdk: gradio, python_version: "{python}".' in result.stderr


@pytest.mark.parametrize("card", ["{title: A, sdk: gradio}", "  title: A", "title: A\npython_version:"])
def test_front_matter_that_takes_no_further_lines_is_kept_with_a_note(tmp_path, card):
    before = (own_app(tmp_path, card=card) / "README.md").read_bytes()
    result = new_space(tmp_path, "--requirement", URL)
    assert (tmp_path / "README.md").read_bytes() == before
    assert 'python_version: "3.12" to the front matter' in result.stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "git+https://example.com/me/lazyengine.git@v0.1.0",
            "https://example.com/lazyengine-0.2.0-py3-none-any.whl",
        ),
        ("git+https://example.com/me/fork", "git+https://example.com/me/fork@main"),
        ("lazyengine[ray] @ https://example.com/1.zip", "https://example.com/me/lazyengine/archive/main.zip"),
        (URL, URL),
        (f"lazyengine @ {URL} \\\n  --hash=sha256:0", "git+https://example.com/mono#egg=lazyengine"),
    ],
)
def test_a_new_requirement_replaces_the_engines_earlier_one(tmp_path, old, new):
    others = [
        "torch",
        "git+https://example.com/lazyengine/other@v1.0",
        "git+https://example.com/mono#egg=mine",
    ]
    assert (
        new_space(own_app(tmp_path, "\n".join([*others, old])), "--update", "--requirement", new).exit_code
        == 0
    )
    assert (tmp_path / "requirements.txt").read_text().splitlines() == [*others, new]


def test_pins_that_leave_room_stay_and_loose_ones_are_narrowed(tmp_path):
    own = ["--prefer-binary", "transformers==5.20.0", "mcp", "numpy<1; os_name == 'nt'", "tokenizers==0.19.1"]
    result = new_space(own_app(tmp_path, "\n".join(own), "python_version: 3.10\r\nsdk_version: 6"))
    assert result.exit_code == 0, result.output
    lines = (tmp_path / "requirements.txt").read_text().splitlines()
    added = {Requirement(line).name for line in lines[len(own) :]}
    assert lines[: len(own)] == own
    assert added & {"transformers", "mcp", "numpy", "tokenizers"} == {"mcp", "numpy"}


def test_a_pin_that_clashes_with_one_of_its_libraries_gets_a_note(tmp_path):
    result = new_space(own_app(tmp_path, "huggingface_hub==0.25.2"), "--requirement", URL)
    assert result.exit_code == 0
    assert "huggingface_hub==0.25.2 in requirements.txt may not install: transformers 5." in result.stderr
