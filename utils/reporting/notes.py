"""The author's text: a Markdown file whose headings assign each passage to a section or a block of the report."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup
from mdit_py_plugins.amsmath import amsmath_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.texmath import texmath_plugin

from ..errors import UserError, warn
from ..io.files import read_text, write_bytes
from .media import read_media
from .page import Block, Section

MAX_NOTES_SIZE_MB = 5
# Each question has the key of its block, the block's title and the text.
COMPARISON_QUESTION = ("comparison", "Comparison", "What did you vary, and what effect did it have?")
FAILURE_QUESTION = ("examples", "Good and bad predictions", "Why does the network fail on the two bad cases?")
PHOTO_QUESTION = ("photos", "Own photos", "Which photos does it get right, and on which does it fail?")
FILTER_QUESTION = ("filters", "Filters and feature maps", "What do the learned filters respond to?")
HEATMAP_QUESTION = ("heatmaps", "Heat maps", "How do heat maps compare with regressing the coordinates?")
EXPLANATIONS = {  # the questions that the course requires, by part
    1: [FAILURE_QUESTION, COMPARISON_QUESTION],
    2: [FAILURE_QUESTION, FILTER_QUESTION, COMPARISON_QUESTION],
    3: [PHOTO_QUESTION],
    4: [HEATMAP_QUESTION, PHOTO_QUESTION],
}
INSTRUCTIONS = "Write below each heading, and add headings of your own. These comments are not shown unless edited."
MAX_HEADING_LEVEL = 6
MAX_QUOTED_LATEX_LENGTH = 80  # in a warning
DISPLAY_MATH_TYPES = ("math_inline_double", "math_block", "math_block_label", "math_block_eqno", "amsmath")


@dataclass(frozen=True)
class Passage:
    level: int
    heading: str  # the Markdown source
    heading_html: Markup
    body_html: Markup


def create_notes(path: Path) -> None:
    lines = [f"<!-- {INSTRUCTIONS} -->", "## Overview\n"]
    for part, explanations in EXPLANATIONS.items():
        lines.append(f"## Part {part}\n")
        lines += [f"### {title}\n<!-- {question} -->\n" for _, title, question in explanations]
    write_bytes(path, "\n\n".join([*lines, "## Extras\n", "## Conclusion\n\n"]).encode())


def insert_notes(path: Path, sections: list[Section], aliases: dict[str, Section]) -> str | None:
    """Add the text of `path` to `sections`, in place, and return the title if the notes begin with one.

    `aliases` are additional headings that select a section. A heading that selects nothing becomes a new section or
    block, after the one that precedes it in the notes.
    """
    introduction, passages = _read_passages(path)
    sections_by_heading = aliases | {name: section for section in sections for name in (section.key, section.title)}
    sections_by_name = {_normalize_heading(name): section for name, section in sections_by_heading.items()}
    title = None
    is_top_level = [passage.level == 1 for passage in passages]
    if sum(is_top_level) == 1 and is_top_level[0] and not _find_section(passages[0], sections_by_name):
        title = passages[0].heading
        introduction += passages.pop(0).body_html

    section = sections[0]
    section.notes += introduction
    target: Section | Block = section
    section_level = MAX_HEADING_LEVEL
    block_level = MAX_HEADING_LEVEL
    for passage_index, passage in enumerate(passages):
        blocks_by_title = {_normalize_heading(block.title): block for block in section.blocks if block.title}
        named_section = _find_section(passage, sections_by_name) if passage.level <= max(2, section_level) else None
        if not named_section and (named_block := blocks_by_title.get(_normalize_heading(passage.heading))):
            target = named_block
            block_level = passage.level
        elif named_section or passage.level <= section_level:
            if named_section is None:
                named_section = Section(f"notes-{passage_index}", passage.heading_html)
                sections.insert(sections.index(section) + 1, named_section)
            section = named_section
            target = section
            section_level = passage.level
            block_level = MAX_HEADING_LEVEL
        elif passage.level <= block_level:
            index = section.blocks.index(target) + 1 if isinstance(target, Block) else 0
            target = Block("own", passage.heading_html)
            section.blocks.insert(index, target)
            block_level = passage.level
        else:
            target.notes += Markup("<h4>{}</h4>").format(passage.heading_html)
        target.notes += passage.body_html
    return title


def _read_passages(path: Path) -> tuple[Markup, list[Passage]]:
    """Return the HTML of the text before the first heading, and a passage for each heading."""
    text = read_text(path, MAX_NOTES_SIZE_MB).replace("\N{NO-BREAK SPACE}", " ")  # NBSP is invalid after a #
    questions = [question for explanations in EXPLANATIONS.values() for *_, question in explanations]
    for comment in (INSTRUCTIONS, *questions):
        text = text.replace(f"<!-- {comment} -->", "")
    parser = _create_markdown_parser(path)
    tokens = parser.parse(text)

    def render_tokens(start: int, stop: int) -> Markup:
        return Markup(parser.renderer.render(tokens[start:stop], parser.options, {}))

    heading_indices = [index for index, token in enumerate(tokens) if token.type == "heading_open" and not token.level]
    heading_indices.append(len(tokens))
    passages = []
    for start, stop in pairwise(heading_indices):  # a heading is three tokens: open, inline and close
        level = int(tokens[start].tag.removeprefix("h"))
        heading_html = render_tokens(start + 1, start + 2)
        passages.append(Passage(level, tokens[start + 1].content, heading_html, render_tokens(start + 3, stop)))
    return render_tokens(0, heading_indices[0]), passages


def _find_section(passage: Passage, sections_by_name: dict[str, Section]) -> Section | None:
    """Return the section that `passage.heading` names, or None. "Part 1: my nose detector" selects part 1."""
    part_prefix = re.match(r"\W*part\s*\d(?=\W*\s)", passage.heading, re.IGNORECASE)
    return sections_by_name.get(_normalize_heading(part_prefix[0] if part_prefix else passage.heading))


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _create_markdown_parser(notes_path: Path) -> MarkdownIt:
    """Return a parser that escapes HTML, and embeds LaTeX and images, whose paths are relative to `notes_path`."""

    def render_image(_: object, tokens: Sequence[Token], index: int, *__: object) -> str:
        return _render_image(notes_path, str(tokens[index].attrs["src"]), tokens[index].content)

    def render_math(_: object, tokens: Sequence[Token], index: int, *__: object) -> str:
        return _render_math(notes_path, tokens[index].content, tokens[index].type in DISPLAY_MATH_TYPES)

    parser = MarkdownIt("js-default").use(amsmath_plugin).use(texmath_plugin, delimiters="brackets")
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True)  # "$5 or $6" is text
    parser.add_render_rule("image", render_image)
    for token_type in ("math_inline", *DISPLAY_MATH_TYPES):
        parser.add_render_rule(token_type, render_math)
    return parser


def _render_image(notes_path: Path, source: str, alt_text: str) -> str:
    try:
        if source.lower().startswith(("http:", "https:", "//")):
            raise UserError(f"{source}: URLs are not supported. Save the image in the directory of the notes.")
        if not source.startswith("data:"):  # Colab pastes images as data URLs
            source = read_media(notes_path.parent / unquote(source).replace("\\", "/")).to_data_url()
    except UserError as error:
        warn(f"{notes_path}: an image is omitted. {error}")
        return f'<span class="missing">[missing image: {html.escape(unquote(source))}]</span>'
    if source.startswith("data:video"):
        return f'<video src="{html.escape(source)}" controls loop muted></video>'
    return f'<img src="{html.escape(source)}" alt="{html.escape(alt_text)}">'


def _render_math(notes_path: Path, latex: str, is_display: bool) -> str:
    """Return MathML, which browsers render without a script."""
    source = latex.strip().replace("{aligned}", "{align*}")  # the converter lacks `aligned`, \lVert and \rVert
    source = source.replace(r"\lVert", r"\|").replace(r"\rVert", r"\|")
    try:
        if source.count("{") - source.count(r"\{") != source.count("}") - source.count(r"\}"):
            raise ValueError("unbalanced braces, for which the converter silently drops text")
        mathml_root = convert_to_element(source, display="block" if is_display else "inline")
    except Exception:  # the converter's exceptions have no common base class
        warn(
            f"{notes_path}: invalid LaTeX is not rendered. Check its braces: {latex.strip()[:MAX_QUOTED_LATEX_LENGTH]}"
        )
        return f'<code class="missing">{html.escape(latex)}</code>'
    for element in mathml_root.iter():
        # The converter writes symbols as entities. Decode them, so that serialization can escape all text.
        element.text = html.unescape(element.text or "")
        for name in ("href", "style", "class"):
            element.attrib.pop(name, None)
    return ElementTree.tostring(mathml_root, encoding="unicode", method="html")
