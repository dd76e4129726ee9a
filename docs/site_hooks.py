"""Makes the site from pages that also read well in the repository.

The README becomes the first page, and each linked file or folder outside `docs/` a page
that shows it.
"""

import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
_SOURCES = ".py", ".c", ".h"
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
_EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    """Markdown would take a docstring's `>>>` for a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def on_files(files, config):
    for path, uri in _PAGES.items():
        files.append(File.generated(config, uri, content=(ROOT / path).read_text()))
    linked = {
        _target(page, link)
        for page in files.documentation_pages()
        for link in _LINK.findall(page.content_string)
    }
    for path in sorted(linked):
        if (uri := _uri(path)).startswith("repository/") and (ROOT / path).exists():
            shown = sorted(f for f in (ROOT / path).glob("*") if f.suffix in _SOURCES)
            content = "".join(map(_listing, shown or [ROOT / path]))
            files.append(File.generated(config, uri, content=content))
    return files


def _listing(file):
    language = file.suffix[1:] or "text"
    return f"# `{file.relative_to(ROOT)}`\n\n````{language}\n{file.read_text()}\n````\n\n"


def on_page_markdown(markdown, page, **_):
    def moved(link):
        uri = _uri(_target(page.file, link[0]))
        return posixpath.relpath(uri, posixpath.dirname(page.file.src_uri) or ".")

    if page.file.src_uri.startswith("repository/"):
        page.meta["search"] = {"exclude": True}
        return markdown
    return _LINK.sub(moved, markdown)


def _target(page, link):
    """From the repository's root."""
    folder = "" if page.src_uri in _PAGES.values() else posixpath.dirname(f"docs/{page.src_uri}")
    return posixpath.normpath(posixpath.join(folder, link))


def _uri(path):
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    # MkDocs leaves out what starts with a dot.
    return _PAGES.get(path, f"repository/{path.lstrip('.')}.md")
