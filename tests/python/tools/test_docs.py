"""The Markdown pages' links and paths resolve, and the README lists every page."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[3]
FOLDERS = ("cmake", "deploy", "docs", "examples", "include", "python", "scripts", "src", "tests")
PAGES = sorted([*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))])

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans(blocks):
    return [span for block in blocks for span in block.children or ()]


def anchors(page):
    """GitHub's anchors: a heading in lower case without punctuation, and numbered if it repeats."""
    blocks, seen, found = parse(page), Counter(), set()
    for index, block in enumerate(blocks):
        if block.type == "heading_open":
            title = "".join(span.content for span in blocks[index + 1].children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def relative_links(page, blocks):
    """Yields each link's text as written, the file that it leads to, and its anchor."""
    for span in spans(blocks):
        link = span.attrs.get("href") or span.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            yield link, (page.parent / unquote(url.path or page.name)).resolve(), unquote(url.fragment)


def broken_links(page):
    return [
        link
        for link, target, anchor in relative_links(page, parse(page))
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target))
    ]


def missing_paths(page):
    """Looks in code spans and shell examples. `*` and the placeholder NAME match any name."""
    blocks = parse(page)
    code = [span.content for span in spans(blocks) if span.type == "code_inline"]
    code += [block.content for block in blocks if block.type == "fence" and block.info == "sh"]
    paths = re.findall(rf"(?<!\S)(?:{'|'.join(FOLDERS)})/[\w./*-]*", "\n".join(code))
    return [path for path in paths if not any(ROOT.glob(re.sub(r"\bNAME\b", "*", path)))]


@each_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@each_page
def test_named_paths_exist(page):
    assert missing_paths(page) == []


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    blocks = parse(readme)
    cells = [blocks[index + 1] for index, block in enumerate(blocks) if block.type == "td_open"]
    listed = {target for _, target, _ in relative_links(readme, cells)}
    manual = {page for page in PAGES if page != readme and not page.is_relative_to(ROOT / "tests")}
    assert ROOT / "docs/hardware.md" in manual
    assert manual - listed == set()


def test_bad_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `tool` A [B]\n## Speed\n## Speed\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#the-tool-a-b", "other.md#speed-1", "#top", "https://example.com/gone.md"]
    bad = ["gone.md", "other.md#speed-2", "other.md#comment", "#speed"]
    page = tmp_path / "page.md"
    rows = "".join(f"| [text]({link}) |\n" for link in good + bad)
    page.write_text(f"# Top\n\n| Links |\n| --- |\n{rows}\n![plot](gone.png)\n")
    assert broken_links(page) == [*bad, "gone.png"]


def test_bad_paths_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "`scripts/test cpp`, `docs/NAME.md`, `src/*/`, `deploy/README.md` and `build/tests/any` pass.\n"
        "`src/gone.h` and `src/gone/NAME.cpp` do not.\n"
        "```sh\npython examples/gone.py\n```\n"
    )
    assert missing_paths(page) == ["src/gone.h", "src/gone/NAME.cpp", "examples/gone.py"]
