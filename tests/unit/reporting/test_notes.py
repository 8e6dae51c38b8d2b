from pathlib import Path

import lxml.html
from PIL import Image

from utils.reporting.notes import create_notes, insert_notes
from utils.reporting.outline import make_sections
from utils.reporting.page import render_page
from utils.reporting.prediction_blocks import UnlabelledInputs

NOTES_PATH = Path("notes.md")


def render_notes(text, **aliases):
    NOTES_PATH.write_text(text)
    sections = make_sections({}, UnlabelledInputs(), [], {})
    title = insert_notes(NOTES_PATH, sections, {name: sections[index] for name, index in aliases.items()})
    return lxml.html.fromstring(render_page(title or "default", sections).decode())


def get_outline(page):
    return [element.text_content() for element in page.xpath("//h1 | //h2 | //h3 | //h4 | //div[@class='notes']/p")]


def test_unedited_template_adds_no_sections():
    create_notes(NOTES_PATH)
    assert get_outline(render_notes(NOTES_PATH.read_text())) == ["default", "Overview"]


def test_edited_template_comment_is_rendered():
    create_notes(NOTES_PATH)
    page = render_notes(NOTES_PATH.read_text().replace("bad cases? -->", "bad cases? Side views. -->", 1))
    assert "Side views." in page.xpath("string(//*[@id='part1']/article[@class='examples'])")


def test_custom_headings_preserve_their_order_and_position():
    lines = [
        "# My title", "a", "## Zebra", "b", "## Apple", "c", "## Part 1: my nose detector", "d", "### Setup", "e",
        "### Good and bad predictions", "f", "#### Detail", "g", "### Overview", "h", "### comparison", "i",
        "## Conclusion", "j", "### Part 1", "k", "## Thanks", "l",
    ]  # fmt: skip
    assert get_outline(render_notes("\n\n".join(lines))) == [
        "My title", "Overview", "a", "Zebra", "b", "Apple", "c", "Part 1: nose tip", "d", "Setup", "e",
        "Good and bad predictions", "f", "Detail", "g", "Overview", "h", "Comparison", "i",
        "Conclusion", "j", "Part 1", "k", "Thanks", "l",
    ]  # fmt: skip


def test_run_name_selects_the_section_of_that_run():
    page = render_notes("## kaggle\n\nfirst\n\n## part3\n\nsecond", kaggle=3)
    assert page.xpath("//*[@id='part3']//p/text()") == ["first", "second"]


def test_html_in_text_and_headings_is_escaped():
    page = render_notes("# <b>x</b>\n\n<script>a</script>\n\n## <script>b</script>\n\nc\n\n## Part 2\n\nd")
    assert not page.xpath("//script | //b")
    assert get_outline(page)[:4] == ["<b>x</b>", "Overview", "<script>a</script>", "<script>b</script>"]


def test_images_and_latex_are_embedded_without_external_resources(capsys):
    Image.new("RGB", (4, 4)).save("my plot.tif")
    page = render_notes(
        "From $5 to $6: $\\alpha^2$ ![plot](<my plot.tif>) ![](https://example.org/a.png) $\\frac{1$\n\n"
        "$$\\href{javascript:go()}{x} \\text{<script>go()</script>}$$"
    )
    assert page.xpath("//msup/*/text()") == ["\N{GREEK SMALL LETTER ALPHA}", "2"]
    assert [source[:23] for source in page.xpath("//@src")] == ["data:image/jpeg;base64,"]
    assert not page.xpath("//script | //@href")
    assert "From $5 to $6" in page.text_content()
    assert page.xpath("//*[@class='missing']/text()") == ["[missing image: https://example.org/a.png]", "\\frac{1"]
    assert capsys.readouterr().err.count("notes.md") == 2
