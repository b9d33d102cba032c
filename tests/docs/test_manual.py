"""The manual's examples run as written, and its links resolve."""

import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.engines import parametrize_engines
from tests.support.websites import generate_image

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGES = sorted((REPOSITORY_ROOT / "docs").glob("*.md"))
CODE_BLOCK = re.compile(r"^( *)```(sh|python)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def working_directory(tmp_path):
    """A directory with the files that the examples refer to."""
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(["panda eating bamboo", "panda cub in bamboo", "fiat panda", "red panda"]):
        (tmp_path / "photos" / f"{name}.jpg").write_bytes(generate_image(seed))
    return tmp_path


@parametrize_engines("es9")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_exit_with_zero(page, engine, website, working_directory):
    index_names = defaultdict(engine.create_index_name)
    text = re.sub(r"(?<=localhost:[89]200/)[a-z]\w*", lambda match: index_names[match[0]], page.read_text())
    text = text.replace("http://localhost:9200", engine.url).replace("curl ", f"curl -u {':'.join(engine.auth)} ")
    website.add_page("/", "panda", "tiger")
    website.default_route = website.routes["/"]
    text = text.replace("https://example.org/", f"{website.url}/")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for indent, language, code in CODE_BLOCK.findall(text):
        script = re.sub(f"(?m)^{indent}", "", code)
        command = ["bash", "-ec", script] if language == "sh" else [sys.executable, "-c", script]
        process = subprocess.Popen(command, cwd=working_directory, env=environment, start_new_session=True)
        try:
            assert process.wait(300) == 0, script
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("page", [REPOSITORY_ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_resolve_to_a_file_and_a_heading(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (path or page.name)
        assert file.exists(), path
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
