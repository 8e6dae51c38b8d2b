"""The content of a page, and its rendering as one HTML file with every figure embedded."""

import base64
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup

MEDIA_TYPES = {
    ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".png": "image/png", ".webp": "image/webp", ".gif": "image/gif",
    ".svg": "image/svg+xml", ".mp4": "video/mp4",
}  # fmt: skip


@dataclass(frozen=True)
class Figure:
    name: str  # the file name, with its suffix
    content: bytes
    caption: str
    is_half_width: bool = False

    def to_data_url(self) -> str:
        media_type = MEDIA_TYPES[Path(self.name).suffix.lower()]
        return f"data:{media_type};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    caption: str = ""


@dataclass(eq=False)
class Block:
    """A subsection. An empty block is not rendered."""

    key: str  # the CSS class
    title: str
    figures: list[Figure] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    paragraphs: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    notes: Markup = field(default_factory=Markup)  # the author's text

    @property
    def is_empty(self) -> bool:
        return not (self.figures or self.tables or self.paragraphs or self.settings or self.notes)


@dataclass(eq=False)
class Section:
    key: str  # the HTML id, and the prefix of the figures' file names
    title: str
    blocks: list[Block] = field(default_factory=list)
    notes: Markup = field(default_factory=Markup)

    def get_block(self, key: str) -> Block:
        return next((block for block in self.blocks if block.key == key), Block(key, ""))

    @property
    def is_empty(self) -> bool:
        return not self.notes and all(block.is_empty for block in self.blocks)


def render_page(title: str, sections: list[Section], author: str = "") -> bytes:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    sections = [section for section in sections if not section.is_empty]
    html = environment.get_template("page.html").render(title=title, author=author, sections=sections)
    return html.encode(errors="replace")


def get_figure_contents(sections: list[Section]) -> dict[str, bytes]:
    """Return the content of every figure, by file name. A repeated name gets a numeric suffix."""
    contents_by_name = {}
    name_counts: Counter[str] = Counter()
    for section in sections:
        for figure in (figure for block in section.blocks for figure in block.figures):
            name = re.sub(r"[^\w.-]", "_", f"{section.key}-{figure.name}")
            name_counts[name] += 1
            if name_counts[name] > 1:
                name = Path(name).with_stem(f"{Path(name).stem}~{name_counts[name]}").name
            contents_by_name[name] = figure.content
    return contents_by_name
