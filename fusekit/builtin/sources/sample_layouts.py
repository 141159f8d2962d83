"""The page layouts of the `sample` source: `draw_<class>` draws a page of that class."""

from collections.abc import Iterator

from .sample_page import BOTTOM, PageCanvas


def _iterate_columns(page: PageCanvas, count: int) -> Iterator[int]:
    """Yield `count` column indices, setting the margins and the cursor of `page` for each."""
    left, top, step = page.left, page.y, (page.right - page.left + 24) // count
    for column in range(count):
        page.left, page.right, page.y = left + column * step, left + (column + 1) * step - 24, top
        yield column


def _draw_letterhead(page: PageCanvas) -> None:
    align = page.random.choice((0, 0.5, 0.5, 1))
    page.draw_text("{company}", page.randint(20, 28), bold=True, align=align)
    page.draw_text("{address}", 14, align=align)
    if page.sample_bool(0.5):
        page.draw_rule(page.randint(1, 3))
    page.advance_cursor(15, 45)


def draw_advertisement(page: PageCanvas) -> None:
    picture_first, align = page.sample_bool(0.5), page.random.choice((0, 0.5, 0.5))
    if picture_first:
        page.draw_picture(page.randint(250, 450))
    page.draw_text("{slogan}", page.randint(38, 60), bold=True, align=align)
    page.advance_cursor(10, 30)
    if not picture_first:
        page.draw_picture(page.randint(220, 400))
    page.draw_text(page.sample_sentences(page.randint(1, 3)), page.randint(18, 23), align=align)
    page.advance_cursor(10, 30)
    page.draw_text("{offer}", page.randint(24, 32), bold=True, align=align)
    if page.sample_bool(0.5):
        page.draw.rectangle((page.left - 20, 35, page.right + 20, BOTTOM), None, page.ink, page.randint(2, 8))


def draw_email(page: PageCanvas) -> None:
    if page.sample_bool(0.7):
        page.draw_text("{role}", bold=True)
        page.draw_rule(3)
    for quoted in range(page.randint(1, 2)):
        if quoted:
            page.draw_text("-----Original Message-----")
        sent = "Sent:", "{weekday}, {date} #:2# PM"
        page.draw_fields(
            ("From:", "{role}"), sent, ("To:", "{department}"), ("Subject:", "{reply} {topic}"), bold=True
        )
        page.advance_cursor(15, 35)
        page.draw_paragraphs(1, 2 - quoted)


def draw_form(page: PageCanvas) -> None:
    if page.sample_bool(0.5):
        _draw_letterhead(page)
    page.draw_text("{form}", page.randint(20, 27), bold=True, align=0.5)
    page.advance_cursor(15, 35)
    has_boxes, height = page.sample_bool(0.6), page.randint(40, 58)
    for _ in range(page.randint(6, 10)):
        cell_count = page.randint(1, 2)
        width = (page.right - page.left) // cell_count
        for x in range(page.left, page.left + cell_count * width, width):
            page.draw_text_line(x + 8, page.y + 12, "{field}")
            top = page.y if has_boxes else page.y + height
            page.draw.rectangle((x, top, x + width - 14 * (not has_boxes), page.y + height), None, page.ink)
            if page.sample_bool(0.3):
                page.draw.rectangle(
                    (x + width - 46, page.y + 12, x + width - 30, page.y + 28), None, page.ink
                )
        page.y += height
    page.advance_cursor(20, 40)
    page.draw_text(page.sample_sentences(2))


def draw_letter(page: PageCanvas) -> None:
    if page.sample_bool(0.8):
        _draw_letterhead(page)
    page.draw_text("{date}", align=page.random.choice((0, 0.7, 1)))
    page.advance_cursor(15, 35)
    for line in ("{role}", "{company}", "{address}"):
        page.draw_text(line)
    page.advance_cursor(15, 30)
    page.draw_text("Dear {role}:")
    page.advance_cursor(10, 20)
    page.draw_paragraphs(2, 3)
    indent = page.random.choice((0, 280))
    page.draw_text("{closing}", indent=indent)
    page.draw_signature(page.left + indent, page.randint(90, 170))
    page.draw_text("{role}", indent=indent)


def draw_memo(page: PageCanvas) -> None:
    if page.sample_bool(0.5):
        _draw_letterhead(page)
    page.draw_text("{memo}", page.randint(20, 28), bold=True, align=page.random.choice((0, 0.5)))
    page.advance_cursor(15, 40)
    page.draw_fields(
        ("TO:", "{department}"), ("FROM:", "{role}"), ("DATE:", "{date}"), ("SUBJECT:", "{topic}")
    )
    if page.sample_bool(0.6):
        page.draw_rule(page.randint(1, 2))
    page.advance_cursor(10, 30)
    page.draw_paragraphs(2, 4)
    page.draw_text("cc: {department}")


def draw_news(page: PageCanvas) -> None:
    page.draw_text("{newspaper} - {weekday}, {date}", 15, align=page.random.choice((0, 0.5)))
    page.draw_rule(2)
    page.draw_text("{headline}", page.randint(30, 46), bold=True)
    page.advance_cursor(10, 20)
    page.size, page.leading, count = 14, 1.25, page.randint(2, 3)
    picture_column = page.randint(0, count)
    for column in _iterate_columns(page, count):
        if column == picture_column:
            page.draw_picture(page.randint(120, 260))
        page.draw_paragraphs(2, 4)


def draw_note(page: PageCanvas) -> None:
    page.advance_cursor(0, 200)
    if page.sample_bool(0.6):
        page.draw_text("From the desk of the {role}", 16, align=0.5)
        page.draw_rule()
    size, has_rules = page.randint(24, 34), page.sample_bool(0.4)
    text = page.sample_sentences(page.randint(1, 3))
    for line in page.wrap_text(text, size, page.right - page.left - 110)[:8]:
        page.draw_text_line(page.left + page.randint(0, 50), page.y, line, size + page.randint(-2, 2))
        page.y += size + page.randint(4, 16)
        if has_rules:
            page.draw_rule()
    page.draw_signature(page.randint(300, 480), page.randint(60, 150))


def draw_report(page: PageCanvas) -> None:
    page.draw_text("{report}", page.randint(19, 26), bold=True, align=0.5)
    page.draw_text("{department}, {date}", align=0.5)
    for section in range(1, page.randint(3, 5)):
        page.advance_cursor(12, 26)
        page.draw_text(f"{section}. {{section}}", bold=True)
        page.draw_paragraphs(1, 1, indent=page.random.choice((0, 30)))
        if page.sample_bool(0.3) and page.y < BOTTOM - 150:
            for _ in range(page.randint(2, 4)):
                for x in (300, 400, 500):
                    page.draw_text_line(page.left + x, page.y, "##.#")
                page.draw_text("{department}", indent=30)


def draw_resume(page: PageCanvas) -> None:
    align = page.random.choice((0, 0.5))
    page.draw_text("{resume}", page.randint(20, 27), bold=True, align=align)
    page.draw_text("{role}, {address}", align=align)
    has_rules = page.sample_bool(0.5)
    headings = page.random.sample(("EXPERIENCE", "POSITIONS HELD", "HONORS", "SKILLS"), 2)
    for heading in ("EDUCATION", *headings):
        page.advance_cursor(14, 30)
        page.draw_text(heading, bold=True)
        if has_rules:
            page.draw_rule()
        for _ in range(page.randint(2, 3)):
            page.draw_fields(("197#-8#", "{degree}" if heading == "EDUCATION" else page.sample_sentences(1)))


def draw_scientific(page: PageCanvas) -> None:
    page.draw_text("{journal}, Vol. ##, pp. ###-###", 14)
    page.advance_cursor(15, 35)
    page.draw_text("{paper}", page.randint(20, 26), bold=True, align=0.5)
    page.draw_text("Laboratory of {science}, {school}", 15, align=0.5)
    page.advance_cursor(12, 25)
    page.size, page.leading = page.randint(14, 15), 1.3
    page.draw_text(f"Abstract. {page.sample_sentences(3)}", indent=25)
    page.advance_cursor(15, 30)
    for column in _iterate_columns(page, page.randint(1, 2)):
        page.draw_text("{method}", bold=True)
        page.draw_paragraphs(2, 3)
        if page.sample_bool(0.4 + 0.4 * column) and page.y < BOTTOM - 190:
            left, right, top, base = page.left + 15, page.left + 235, page.y, page.y + 140
            page.draw.line((left, top, left, base, right, base), page.ink, 2)
            curve = [(x, base - (x - left) // 2 - page.randint(0, 30)) for x in range(left, right, 25)]
            page.draw.line(curve, page.ink, 2)
            page.y = base + 10
            page.draw_text("Fig. #. Mean {measure}.")
