"""A MkDocs hook that makes a page of the README, and of each file outside docs/ that is linked.

So one relative link works both in the repository and in the manual, which needs no network.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

_PROJECT = Path(__file__).parents[2]
_IN_THE_NAVIGATION = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "examples/README.md": "examples.md",
}
_RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> None:
    def linked(text: str, path: str) -> str:
        """The text of the project's file at `path`, with links that lead to pages."""

        def to_page(link: re.Match[str]) -> str:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
            if not (_PROJECT / target).exists():
                return link[0]  # for MkDocs to report
            add(target)
            return posixpath.relpath(_page_of(target), posixpath.dirname(_page_of(path)) or ".")

        return _RELATIVE_LINK.sub(to_page, text)

    def add(path: str) -> None:
        if not files.get_file_from_path(_page_of(path)):
            files.append(page := File.generated(config, _page_of(path), content=""))
            if path not in _IN_THE_NAVIGATION:
                page.inclusion = InclusionLevel.NOT_IN_NAV
            page.content_string = linked(_as_markdown(path), path)

    for page in files.documentation_pages():
        page.content_string = linked(page.content_string, f"docs/{page.src_uri}")
    for path in _IN_THE_NAVIGATION:
        add(path)


def _page_of(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _IN_THE_NAVIGATION.get(path, f"repository/{path.replace('.', '-')}.md")


def _as_markdown(path: str) -> str:
    file, title = _PROJECT / path, f"# `{path}`\n\n"
    if file.is_dir():
        names = sorted(own.name for own in file.iterdir() if own.name[0] not in "._")
        return title + "".join(f"- [`{name}`]({file.name}/{name})\n" for name in names)
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".ipynb":
        cells = [(own["cell_type"], "".join(own["source"])) for own in json.loads(text)["cells"]]
        return "\n\n".join(_fenced(own, "py") if kind == "code" else own for kind, own in cells)
    return text if file.suffix == ".md" else title + _fenced(text, file.suffix[1:])


def _fenced(code: str, language: str) -> str:
    return f"````{language}\n{code.rstrip()}\n````"
