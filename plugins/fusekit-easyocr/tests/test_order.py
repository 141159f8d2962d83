import pytest
from fusekit_easyocr.order import Phrase, order_words


def make_phrase(text, left, top, width=100):
    return Phrase(text, left, top, left + width, top + 20)


def get_line_texts(phrases, **options):
    words = order_words(phrases[::-1], (1000, 1000), **options)
    return [" ".join(word.text for word in words if word.line == line) for line in range(words[-1].line + 1)]


def test_columns_are_read_sequentially_between_title_and_footer():
    columns = [
        make_phrase(f"{side}{row}", x, 100 + 30 * row, 400)
        for side, x in [("a", 50), ("b", 550)]
        for row in range(3)
    ]
    page = [make_phrase("title", 300, 20, 400), *columns, make_phrase("footer", 50, 900, 900)]
    assert get_line_texts(page) == ["title", "a0", "a1", "a2", "b0", "b1", "b2", "footer"]


def test_form_is_read_row_by_row():
    cells = [
        make_phrase(f"{side}{row}", x, 30 * row)
        for side, x in [("key", 50), ("value", 550)]
        for row in range(3)
    ]
    assert get_line_texts(cells) == ["key0 value0", "key1 value1", "key2 value2"]


def test_overlapping_skewed_lines_stay_separate():
    cells = [
        make_phrase(f"{'ab'[row]}{x}", 110 * x, 100 + 24 * row - 7 * x) for row in range(2) for x in range(5)
    ]
    assert get_line_texts(cells) == ["a0 a1 a2 a3 a4", "b0 b1 b2 b3 b4"]


def test_word_boxes_are_proportional_and_clipped_to_page():
    words = order_words([Phrase(" ab  cdefghi", 20, -5, 120, 25, 0.7), make_phrase(" ", 0, 0)], (100, 50))
    assert [(word.text, word.confidence) for word in words] == [("ab", 0.7), ("cdefghi", 0.7)]
    assert [word.box for word in words] == [(0.2, 0, 0.4, 0.5), (0.5, 0, 1, 0.5)]


def test_right_to_left_scripts_start_on_the_right():
    words = order_words(
        [make_phrase("c", 0, 0), make_phrase("a b", 700, 0, 300)], (1000, 1000), right_to_left=True
    )
    assert [word.text for word in words] == ["a", "b", "c"]
    assert words[0].box == pytest.approx((0.9, 0, 1, 0.02))
