import random
import subprocess
import sys
from itertools import pairwise

import pikepdf
import pypdfium2 as pdfium
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from fusekit import File, InputError, Part, Record
from fusekit.apps.split.page_copier import PageCopier
from fusekit.apps.split.parts_directory import open_parts_directory


def make_pdf(path, count, seed=0):
    """Write a PDF whose pages have text, a rotation and an image, and share one resource dictionary."""
    pdf, name = pikepdf.new(), pikepdf.Name
    font = {"/Type": name.Font, "/Subtype": name.Type1, "/BaseFont": name.Helvetica}
    resources = pdf.make_indirect(pikepdf.Dictionary(XObject={}, Font={"/F": font}))
    for index in range(count):
        pixels = random.Random(f"{seed} {index}").randbytes(64)
        resources.XObject[f"/I{index}"] = pdf.make_stream(
            pixels, Subtype=name.Image, Width=8, Height=8, BitsPerComponent=8, ColorSpace=name.DeviceGray
        )
        page = pdf.add_blank_page(page_size=(100, 120))
        page.Resources, page.Rotate = resources, index % 4 * 90
        page.Contents = pdf.make_stream(
            b"BT /F 9 Tf 9 99 Td (page %d) Tj ET 50 0 0 50 0 0 cm /I%d Do" % (index, index)
        )
    pdf.save(path)
    return path


def make_tiff(path, count, seed=0):
    pages = [
        Image.frombytes("L", (16, 24), random.Random(f"{seed} {index}").randbytes(384))
        for index in range(count)
    ]
    options = {"compression": "jpeg", "dpi": (200, 100), "tiffinfo": {274: 3}}
    pages[0].save(path, save_all=True, append_images=pages[1:], **options)
    return path


def render_pages(path):
    """Return the pixels, text and display attributes of every page of `path`."""
    if path.suffix == ".tif":
        with Image.open(path) as tiff:
            return [
                (dict(page.info), page.tag_v2[274], page.tobytes()) for page in ImageSequence.Iterator(tiff)
            ]
    with pdfium.PdfDocument(path) as pdf:
        return [
            (page.get_rotation(), page.get_textpage().get_text_bounded(), page.render().to_pil().tobytes())
            for page in pdf
        ]


def write_parts(stack, starts, count, directory):
    parts = [Part(first_page=first, last_page=stop - 1) for first, stop in pairwise([*starts, count + 1])]
    with open_parts_directory(directory) as target:
        target.write_parts(Record(str(stack), {"image": File(stack)}), parts)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.mark.parametrize(("make_stack", "suffix"), [(make_pdf, ".pdf"), (make_tiff, ".tif")])
@settings(max_examples=12, deadline=None)
@given(cuts=st.lists(st.booleans(), max_size=11))
def test_concatenated_parts_equal_the_source_pages(tmp_path_factory, make_stack, suffix, cuts):
    directory = tmp_path_factory.mktemp("stack")
    stack = make_stack(directory / f"stack{suffix}", len(cuts) + 1)
    starts = [1, *(page for page, is_cut in enumerate(cuts, 2) if is_cut)]
    write_parts(stack, starts, len(cuts) + 1, directory / "parts")
    files = sorted(directory.glob(f"parts/*{suffix}"))
    assert len(files) == len(starts)
    assert [page for file in files for page in render_pages(file)] == render_pages(stack)


def test_part_contains_no_image_of_other_pages(tmp_path):
    with PageCopier(make_pdf(tmp_path / "stack.pdf", 3)) as copier:
        copier.write_pages([2], tmp_path / "part.pdf")
    with pikepdf.open(tmp_path / "part.pdf") as part:
        images = [node for node in part.objects if isinstance(node, pikepdf.Stream) and "/Width" in node]
        assert [node.read_bytes() for node in images] == [random.Random("0 1").randbytes(64)]


KILL_SCRIPT = """
import os, sys
from pathlib import Path
from fusekit import File, Part, Record
from fusekit.apps.split.parts_directory import open_parts_directory
stack, directory, remaining = Path(sys.argv[1]), Path(sys.argv[2]), [0] * int(sys.argv[3])
sys.addaudithook(lambda event, _: event == "os.rename" and (remaining.pop() if remaining else os._exit(9)))
with open_parts_directory(directory) as target:
    parts = [Part(first_page=number, last_page=number + 1) for number in (1, 3)]
    target.write_parts(Record("", {"image": File(stack)}), parts)
"""


@pytest.mark.parametrize("rename_count", range(3))
def test_rerun_after_a_kill_completes_without_duplicates(tmp_path, rename_count):
    stack = make_pdf(tmp_path / "stack.pdf", 4)
    write_parts(stack, [1, 3], 4, tmp_path / "whole")
    killed = subprocess.run(
        [sys.executable, "-B", "-c", KILL_SCRIPT, stack, tmp_path / "parts", str(rename_count)]
    )
    assert killed.returncode == 9
    assert read_directory(tmp_path / "parts").items() < read_directory(tmp_path / "whole").items()
    write_parts(stack, [1, 3], 4, tmp_path / "parts")
    assert read_directory(tmp_path / "parts") == read_directory(tmp_path / "whole")


def test_stack_with_the_same_name_overwrites_nothing(tmp_path):
    for seed in range(2):
        write_parts(make_tiff(tmp_path / "post.tif", 2, seed), [1, 2], 2, tmp_path / "parts")
    assert sorted(read_directory(tmp_path / "parts")) == [
        "post-2-p1-1.tif",
        "post-2-p2-2.tif",
        "post-p1-1.tif",
        "post-p2-2.tif",
    ]


def test_rewriting_a_stack_with_different_cuts_is_rejected(tmp_path):
    stack = make_tiff(tmp_path / "post.tif", 3)
    write_parts(stack, [1, 2], 3, tmp_path / "parts")
    with pytest.raises(InputError, match="cut differently"):
        write_parts(stack, [1, 3], 3, tmp_path / "parts")
    assert len(read_directory(tmp_path / "parts")) == 2


def test_stack_keeps_its_reserved_names_when_an_earlier_name_is_freed(tmp_path):
    for seed in range(2):
        write_parts(make_tiff(tmp_path / "post.tif", 2, seed), [1, 2], 2, tmp_path / "parts")
    for part in tmp_path.glob("parts/post-p*"):
        part.unlink()
    write_parts(tmp_path / "post.tif", [1, 2], 2, tmp_path / "parts")
    assert sorted(read_directory(tmp_path / "parts")) == ["post-2-p1-1.tif", "post-2-p2-2.tif"]


def test_renamed_stack_writes_only_its_missing_parts(tmp_path):
    write_parts(stack := make_tiff(tmp_path / "post.tif", 2), [1, 2], 2, tmp_path / "parts")
    expected = read_directory(tmp_path / "parts")
    (tmp_path / "parts/post-p2-2.tif").unlink()
    write_parts(stack.rename(tmp_path / "monday.tif"), [1, 2], 2, tmp_path / "parts")
    assert read_directory(tmp_path / "parts") == expected


def test_parts_inherit_the_permissions_of_the_stack(tmp_path):
    (stack := make_tiff(tmp_path / "post.tif", 2)).chmod(0o640)
    write_parts(stack, [1, 2], 2, tmp_path / "parts")
    assert [part.stat().st_mode & 0o777 for part in tmp_path.glob("parts/*.tif")] == [0o640, 0o640]
