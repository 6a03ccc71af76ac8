"""Have MkDocs take in the README, and give a page to each file that the manual links to.

Links are written for a reader of the repository, so they are rewritten here for the site.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent.resolve()
DOCS = ROOT / "docs"
PAGES = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "security.md": ROOT / "SECURITY.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")


def address_of(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    names = {source: name for name, source in PAGES.items()}
    return names.get(path, f"source/{path.relative_to(ROOT).as_posix()}.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, source in PAGES.items():
        files.append(File.generated(config, name, content=source.read_text()))
    pages = [*DOCS.glob("*.md"), *PAGES.values()]
    linked = {(p.parent / link).resolve() for p in pages for link in LINK.findall(p.read_text())}
    for path in linked - set(pages):
        if not path.is_relative_to(DOCS):
            code = f"````{path.suffix[1:]}\n{path.read_text()}````"
            content = f"# `{path.relative_to(ROOT).as_posix()}`\n\n{code}\n"
            files.append(File.generated(config, address_of(path), content=content))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    name = page.file.src_uri
    if name.startswith("source/"):
        return markdown
    folder = ROOT if name in PAGES else DOCS
    return LINK.sub(lambda link: address_of((folder / link[0]).resolve()), markdown)
