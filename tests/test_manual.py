"""The manual builds, is whole in a browser, and names only what exists."""

import re
import shlex
import subprocess
import sys
import threading
import tomllib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
import yaml
from browser import WIDE, chromium, flaws_of, links_and_places
from conftest import PROJECT

import floa_app
import strategies
from attacks import ATTACKS
from floa_app.cli.main import app
from floa_app.settings.reading import read_arguments
from strategies.rules import RULES, STEPS

PAGES = [PROJECT / "README.md", PROJECT / "CONTRIBUTING.md", *sorted(PROJECT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_): ...


@pytest.fixture
def address(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=site)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_the_reference_has_every_public_name_and_command(site):
    names = [f"{own.__name__}.{name}" for own in (floa_app, strategies) for name in own.__all__]
    reference = (site / "reference.html").read_text()
    assert [name for name in names if f'id="{name}"' not in reference] == []
    assert "The share of the devices that train in each round" in reference
    commands = (site / "commands.html").read_text()
    assert "Usage: floa deploy approve" in commands and "--dry-run" in commands


@pytest.mark.browser
def test_every_page_is_whole_without_the_network_wide_and_on_a_phone(site, address):
    flaws, links, places = [], set(), set()
    with chromium() as (page, errors):
        for file in sorted(set(site.rglob("*.html")) - {site / "404.html"}):
            page.goto(address + file.relative_to(site).as_posix(), wait_until="networkidle")
            flaws += flaws_of(page)
            own_links, own_places = links_and_places(page)
            links, places = links | own_links, places | own_places
        page.get_by_placeholder("Search").press_sequentially("cleanse")
        page.wait_for_selector(".md-search-result a[href*='backdoors.html']")
    assert (flaws, errors) == ([], [])
    assert {link for link in links if link.startswith(address)} - places == set()
    assert address + "tutorial.html" in links


@pytest.mark.browser
def test_the_browser_notices_what_it_is_there_to_notice():
    table = f"<table width={2 * WIDE['width']}><tr><td>x</table>"
    with chromium() as (page, errors):
        page.set_content(f"<div style='overflow: auto'>{table}</div>")
        assert flaws_of(page) == []
        page.set_content(f"<div style='overflow: hidden'>{table}</div><script>boom()</script>")
        assert len(flaws_of(page)) == 2 and "boom" in errors[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_commands_flags_settings_and_files_that_exist(page, monkeypatch):
    monkeypatch.chdir(PROJECT)
    text = page.read_text().replace("\\\n", "")
    for line in re.findall(r"(?:^ *|`)floa ([a-z][^`\n]*)", text, re.M):
        command, words = typer.main.get_command(app), shlex.split(re.split(r"  +[a-z]+ ", line)[0])
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= flags, line
        if command.name == "run":
            read_arguments([word for word in words if "=" in word])
    for path in re.findall(r"`((?:floa_app|strategies|attacks|tests|benchmarks)/[\w./-]*)`", text):
        assert (PROJECT / path).exists(), path
    for name in re.findall(r"[Ss]weep:? `([\w-]+)`", text):
        assert (PROJECT / f"benchmarks/sweeps/{name}.toml").exists(), name
    for module in re.findall(r"python -m ([\w.]+)", text):
        files = (PROJECT / f"{module.replace('.', '/')}{end}.py" for end in ("", "/__main__"))
        assert module in ("pip", "venv") or any(own.exists() for own in files)


def test_the_readme_counts_rightly_and_leads_to_every_page():
    readme = (PROJECT / "README.md").read_text()
    assert f"| {len(RULES)}, and {len(STEPS)} steps" in readme
    assert f"| {len(ATTACKS.keys() - {'none'})}, with backdoors" in readme
    assert [page.name for page in PAGES[1:] if page.name not in readme] == []


def test_the_citation_is_of_this_version_and_credits_the_project():
    citation = yaml.safe_load((PROJECT / "CITATION.cff").read_text())
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    assert citation.keys() >= {"cff-version", "message", "title", "authors"}  # CFF 1.2 needs these
    assert [citation[key] for key in ("version", "license")] == [
        project["version"],
        project["license"],
    ]
    assert [list(author) for author in citation["authors"]] == [["name"]]
