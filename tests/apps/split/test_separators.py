import pytest
from PIL import Image, ImageDraw

import fusekit
from fusekit.inference.segmentation.patch_codes import find_narrow_width
from fusekit.inference.segmentation.separators import SeparatorMatcher
from tests.apps.split.stacks import (
    BLANK_PAGE,
    PATCH_CODES,
    draw_patch_code,
    make_document,
    make_title_page,
    simulate_scan,
    write_stack,
)
from tests.factories import make_page


@pytest.mark.parametrize("pattern", PATCH_CODES.values())
def test_patch_code_is_detected_in_skewed_and_rotated_scans(pattern):
    page = simulate_scan(draw_patch_code(pattern), skew=2.5)
    assert find_narrow_width(page)
    assert find_narrow_width(page.transpose(Image.Transpose.ROTATE_90).reduce(2))


@pytest.mark.parametrize("pattern", ["NNNN", "WWWW", "WNN", "WNNN", "NWNWNWNNW"])
def test_other_bar_patterns_are_rejected(pattern):
    assert not find_narrow_width(simulate_scan(draw_patch_code(pattern)))


def draw_code(paper_mm, dpi, length_mm=50.8):
    """Return a sheet with a patch code in the standard's dimensions."""
    scale, left = dpi / 25.4, 20.0
    page = Image.new("L", [round(side * scale) for side in paper_mm], 255)
    for width in (2.03, 5.08, 2.03, 5.08):
        corners = [left * scale, 33 * scale, (left + width) * scale - 1, (33 + length_mm) * scale - 1]
        ImageDraw.Draw(page).rectangle(corners, fill=0)
        left += width + 2.03
    return page


@pytest.mark.parametrize("paper_mm", [(74, 105), (210, 297), (216, 356), (279, 432), (297, 420), (420, 594)])
def test_two_inch_code_is_a_separator_at_every_paper_size(classifier, tmp_path, paper_mm):
    [invoice] = make_document("invoice", 60)
    pages = [invoice]
    for dpi, rotation in [(100, 0), (150, 90), (200, 270)]:
        sheet = simulate_scan(draw_code(paper_mm, dpi), shift=(0, 0)).rotate(rotation, expand=True)
        pages += [(sheet, ""), invoice]
    parts = classifier.split(write_stack(tmp_path / "stack.tif", pages))
    assert [part.separators for part in parts] == [[], [2], [4], [6]]


@pytest.mark.parametrize("paper_mm", [(210, 297), (297, 420)])
def test_short_bars_are_rejected(paper_mm):
    assert not find_narrow_width(draw_code(paper_mm, 66, length_mm=25))


def test_matcher_accepts_rescans_and_rejects_other_sparse_pages(tmp_path):
    make_title_page("SEPARATOR").save(tmp_path / "sheet.png")
    matcher = SeparatorMatcher(tmp_path / "sheet.png")
    assert matcher.is_separator(simulate_scan(make_title_page("SEPARATOR"), skew=181))
    others = [make_title_page("APPENDIX A"), make_title_page("SCHEDULE"), make_page("letter", 0)[0]]
    assert not any(map(matcher.is_separator, others))


def test_blank_or_missing_separator_file_raises_with_its_path(tmp_path):
    BLANK_PAGE[0].save(tmp_path / "white.png")
    with pytest.raises(fusekit.FusekitError, match=r"white\.png is blank"):
        SeparatorMatcher(tmp_path / "white.png")
    with pytest.raises(fusekit.FusekitError, match=r"gone\.png: .*no such file"):
        SeparatorMatcher(tmp_path / "gone.png")
