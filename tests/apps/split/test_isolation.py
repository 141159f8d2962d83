"""A part holds what its pages use, nothing of other pages, and the stack's restrictions and conformance."""

import cProfile
import re
import struct
import zlib

import pikepdf
import pypdfium2 as pdfium
import pytest
import tifftools
from pikepdf import Dictionary, Name
from PIL import Image

from fusekit import InputError
from fusekit.apps.split.page_copier import PageCopier
from tests.apps.split.marked_pdfs import BOX, SHARING_CASES, MarkedPdf, show_text


def write_part(stack_path, pages):
    with PageCopier(stack_path) as copier:
        copier.write_pages(pages, part_path := stack_path.with_stem("part"))
    return part_path


def build_stack(*cases):
    stack = MarkedPdf()
    for case in cases:
        SHARING_CASES[case](stack)
    return stack


def find_marked_pages(path):
    """Search every object of the file, reachable or not, with its streams decoded."""
    content = path.read_bytes()
    with pikepdf.open(path) as pdf:
        for node in pdf.objects:
            if isinstance(node, pikepdf.Stream):
                content += node.read_bytes() + node.stream_dict.unparse()
            elif isinstance(node, pikepdf.Object):
                content += node.unparse(resolved=True)
    return sorted({int(number) for number in re.findall(rb"SECRET(\d)", content)})


def render_pages(path):
    with pdfium.PdfDocument(path) as pdf:
        pdf.init_forms()
        return [(page.render().to_pil().tobytes(), page.get_textpage().get_text_bounded()) for page in pdf]


@pytest.mark.parametrize("case", SHARING_CASES)
def test_part_renders_identically_and_holds_no_object_of_other_pages(tmp_path, case):
    stack_path = build_stack(case).save(tmp_path / "stack.pdf")
    expected = render_pages(stack_path)
    with PageCopier(stack_path) as copier:
        for pages in ([1], [2], [3], [1, 3]):
            copier.write_pages(pages, part_path := tmp_path / "part.pdf")
            assert find_marked_pages(part_path) == pages
            assert render_pages(part_path) == [expected[page - 1] for page in pages]


def test_part_keeps_its_field_names_values_and_default_font(tmp_path):
    stack_path = build_stack("inherited_field_value").save(tmp_path / "stack.pdf")
    with pikepdf.open(write_part(stack_path, [2, 3])) as part:
        values = {field.fully_qualified_name: field.value for field in part.acroform.fields}
        assert values == {"form.SECRET2": "SECRET2", "form.SECRET3": "SECRET3"}
        assert part.Root.AcroForm.DR.Font.F.BaseFont == Name.Helvetica


def test_part_keeps_its_own_links_bookmarks_and_tags(tmp_path):
    stack_path = build_stack("links_and_actions", "outline", "structure_tree").save(tmp_path / "stack.pdf")
    with pikepdf.open(write_part(stack_path, [2, 3])) as part:
        page_ids = [page.obj.objgen for page in part.pages]
        links = part.pages[0].Annots
        assert [link.Dest[0].objgen for link in links if "/Dest" in link] == page_ids
        assert [link.A.D[0].objgen for link in links if "/D" in link.get("/A", {})] == page_ids
        [bookmark] = part.open_outline().root
        assert [item.destination[0].objgen for item in (bookmark, *bookmark.children)] == page_ids
        *figures, spanning = part.Root.StructTreeRoot.K.K
        assert [figure.Alt for figure in figures] == ["SECRET2", "SECRET3"]
        assert [content.Pg.objgen for content in spanning.K] == page_ids
        parents = pikepdf.NumberTree(part.Root.StructTreeRoot.ParentTree)
        assert parents[int(part.pages[1].StructParents)][0].Alt == "SECRET3"


def test_part_keeps_tags_of_a_direct_parent_tree(tmp_path):
    root = (stack := build_stack("structure_tree")).root.StructTreeRoot
    root.ParentTree = Dictionary(Nums=root.ParentTree.Nums)
    with pikepdf.open(write_part(stack.save(tmp_path / "stack.pdf"), [2])) as part:
        assert part.Root.StructTreeRoot.K.K[0].Alt == "SECRET2"


def test_part_keeps_links_by_page_index_and_by_non_utf8_name(tmp_path):
    stack, name = MarkedPdf(), pikepdf.Object.parse(b"/Secci#f3n")
    stack.root.Dests = Dictionary()
    stack.root.Dests[name] = [stack.pages[2], Name.Fit]
    for destination in (name, [2, Name.Fit], [0, Name.Fit]):
        stack.pages[1].Annots.append(stack.add(Subtype=Name.Link, Rect=BOX, Dest=destination))
    with pikepdf.open(write_part(stack.save(tmp_path / "stack.pdf"), [2, 3])) as part:
        targets = [link.Dest[0].objgen for link in part.pages[0].Annots if "/Dest" in link]
        assert targets == [part.pages[1].obj.objgen] * 2


def test_part_keeps_its_own_page_labels(tmp_path):
    stack = MarkedPdf()
    stack.root.PageLabels = Dictionary(Nums=[0, {"/P": "SECRET1"}, 1, {"/S": Name.r, "/P": "A-", "/St": 4}])
    part_path = write_part(stack.save(tmp_path / "stack.pdf"), [3])
    with pdfium.PdfDocument(part_path) as part:
        assert part.get_page_label(0) == "A-v"
    assert find_marked_pages(part_path) == [3]


@pytest.mark.parametrize("damage", ["corrupt tail", "wrong filter", "null stream"])
def test_page_with_damaged_content_is_cut_as_it_renders(tmp_path, damage):
    page, compressor = (stack := MarkedPdf()).pages[1], zlib.compressobj()
    content = show_text("SECRET2", 100) + b" /X1 Do "
    if damage == "corrupt tail":
        content = compressor.compress(content) + compressor.flush(zlib.Z_FULL_FLUSH) + b"\xff" * 9
    if damage == "null stream":
        page.Contents = [page.Contents, None]
    else:
        page.Contents.write(content, filter=Name.FlateDecode)
    stack_path = stack.save(tmp_path / "stack.pdf", compress_streams=False)
    part_path = write_part(stack_path, [2])
    assert render_pages(part_path) == render_pages(stack_path)[1:2]
    with pikepdf.open(part_path) as part:
        assert part.pages[0].Resources.XObject.keys() == {"/X1"}


def test_cost_of_a_part_does_not_grow_with_shared_tags_fields_and_bookmarks(tmp_path):
    call_counts = []
    for page_count in (20, 200):
        stack = build_stack("structure_tree", "field_parent")
        document, field = stack.root.StructTreeRoot.K, stack.root.AcroForm.Fields[0]
        with stack.pdf.open_outline() as outline:
            for index in range(3, page_count):
                page = stack.pdf.add_blank_page().obj
                document.K.append(stack.add(S=Name.P, P=document, Pg=page, K=0))
                field.Kids.append(stack.add(T=str(index), Parent=field))
                outline.root.append(pikepdf.OutlineItem(str(index), index))
        with PageCopier(stack.save(tmp_path / "stack.pdf")) as copier:
            copier.write_pages([1], tmp_path / "part.pdf")
            with cProfile.Profile() as profile:
                copier.write_pages([2], tmp_path / "part.pdf")
        call_counts.append(sum(entry.callcount for entry in profile.getstats()))
    assert call_counts[1] < 1.1 * call_counts[0]


def test_part_keeps_streams_compressed_and_is_reproducible(tmp_path):
    stack_path = build_stack().save(tmp_path / "stack.pdf")
    content = write_part(stack_path, [2]).read_bytes()
    with pikepdf.open(stack_path) as stack:
        assert stack.pages[1].Contents.Filter == Name.FlateDecode
        assert stack.pages[1].Contents.read_raw_bytes() in content
    assert write_part(stack_path, [2]).read_bytes() == content


@pytest.mark.parametrize("revision", [3, 4, 6])
def test_part_keeps_restrictions_and_owner_password(tmp_path, revision):
    permissions = pikepdf.Permissions(extract=False, print_highres=False)
    is_aes = revision > 3
    encryption = pikepdf.Encryption(owner="owner", R=revision, allow=permissions, aes=is_aes, metadata=is_aes)
    stack_path = build_stack("metadata", "field_parent").save(tmp_path / "stack.pdf", encryption=encryption)
    part_path = write_part(stack_path, [2])
    with pikepdf.open(stack_path) as stack, pikepdf.open(part_path, password="owner") as part:
        assert part.owner_password_matched
        assert (stack.encryption.P, revision) == (part.encryption.P, part.encryption.R)
    assert find_marked_pages(part_path) == [2]
    assert render_pages(part_path) == render_pages(stack_path)[1:2]


def test_part_keeps_pdfa_identification_and_output_intent(tmp_path):
    stack = build_stack("metadata")
    profile = stack.pdf.make_stream(b"ICC profile", N=3)
    stack.root.OutputIntents = [
        stack.add(Type=Name.OutputIntent, S=Name.GTS_PDFA1, DestOutputProfile=profile)
    ]
    with pikepdf.open(write_part(stack.save(tmp_path / "stack.pdf", min_version="1.7"), [1])) as part:
        assert (part.open_metadata().pdfa_status, part.pdf_version) == ("2B", "1.7")
        assert part.Root.OutputIntents[0].DestOutputProfile.read_bytes() == b"ICC profile"
        assert "/ID" in part.trailer


def add_attachment(stack):
    stack.pdf.attachments["factur-x.xml"] = pikepdf.AttachedFileSpec(
        stack.pdf, b"<a/>", filename="factur-x.xml"
    )


def add_associated_file(stack):
    stack.root.AF = [pikepdf.AttachedFileSpec(stack.pdf, b"<a/>", filename="factur-x.xml").obj]


def add_nested_signature(stack):
    signature = stack.add(Type=Name.Sig, ByteRange=[0, 1, 2, 3], Contents="signature")
    stack.add_fields().Kids.append(stack.add(T="signature", FT=Name.Sig, V=signature))


@pytest.mark.parametrize(
    ("add_content", "expected"),
    [
        (add_attachment, "its attachment factur-x.xml"),
        (add_associated_file, "its attachment factur-x.xml"),
        (add_nested_signature, "its digital signature"),
    ],
)
def test_cut_that_would_lose_content_is_refused(tmp_path, add_content, expected):
    add_content(stack := MarkedPdf())
    stack_path = stack.save(tmp_path / "stack.pdf")
    with pytest.raises(InputError, match=f"would lose {expected}"):
        write_part(stack_path, [1])
    assert not (tmp_path / "part.pdf").exists()
    assert write_part(stack_path, [1, 2, 3]).read_bytes() == stack_path.read_bytes()


def test_unsigned_signature_field_does_not_prevent_a_cut(tmp_path):
    stack = MarkedPdf()
    field = stack.add_annotation(stack.pages[0], Name.Widget, "SECRET1", FT=Name.Sig, T="signature")
    stack.root.AcroForm = stack.add(Fields=[field])
    with pikepdf.open(write_part(stack.save(tmp_path / "stack.pdf"), [1])) as part:
        assert Name.Sig == part.Root.AcroForm.Fields[0].FT


def test_tiff_part_holds_no_linked_page_and_no_description_of_the_stack(tmp_path):
    pages = [Image.frombytes("L", (7, 8), b"SECRET%d" % number * 8) for number in (1, 2, 3)]
    pages[0].save(tmp_path / "plain.tif", save_all=True, append_images=pages[1:])
    directories = tifftools.read_tiff(tmp_path / "plain.tif")["ifds"]
    for number, directory in enumerate(directories, 1):
        directory["tags"][269] = {"datatype": 2, "data": "SECRET1 SECRET2 SECRET3"}
        directory["tags"][270] = {"datatype": 2, "data": f"page {number}"}
    directories[0]["tags"][34665] = {
        "datatype": 13,
        "ifds": [[{"tags": {36864: {"datatype": 7, "data": b"0230"}}}]],
    }
    tifftools.write_tiff(directories, stack_path := tmp_path / "stack.tif")
    first, second, _ = tifftools.read_tiff(stack_path)["ifds"]
    content = bytearray(stack_path.read_bytes())
    # Link the Exif directory, which has one 12-byte tag, to the second page.
    struct.pack_into("<I", content, first["tags"][34665]["ifds"][0][0]["offset"] + 14, second["offset"])
    stack_path.write_bytes(content)
    for number in (1, 2):
        content = write_part(stack_path, [number]).read_bytes()
        assert set(re.findall(rb"SECRET\d|page \d", content)) == {b"SECRET%d" % number, b"page %d" % number}
