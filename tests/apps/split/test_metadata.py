"""A part keeps the metadata and conformance claims that are true of it, and no description of the stack."""

import pikepdf
import pytest
from pikepdf import Dictionary, Name

from tests.apps.split.test_isolation import build_stack, find_marked_pages, write_part

PDFUA = "http://www.aiim.org/pdfua/ns/id/"
PDFX = "http://www.npes.org/pdfx/ns/id/"
PACKET = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- SECRET3 -->
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="SECRET3" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:case="urn:SECRET3"
  xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:mm="http://ns.adobe.com/xap/1.0/mm/"
  xmlns:a="http://www.aiim.org/pdfa/ns/id/" xmlns:ua="{PDFUA}" xmlns:px="{PDFX}"
  xmlns:extension="http://www.aiim.org/pdfa/ns/extension/" xmlns:schema="http://www.aiim.org/pdfa/ns/schema#"
  xmp:CreatorTool="Scanner" case:number="SECRET3" mm:DocumentID="SECRET3" %s>
<xmp:CreateDate>2026-03-16T10:00:00Z</xmp:CreateDate>
<dc:title><rdf:Alt><rdf:li xml:lang="x-default">SECRET3</rdf:li></rdf:Alt></dc:title>
<mm:Pantry><rdf:Bag><rdf:li><rdf:Description xmp:CreatorTool="SECRET3"/></rdf:li></rdf:Bag></mm:Pantry>
<extension:schemas><rdf:Bag>
<rdf:li rdf:parseType="Resource"><schema:namespaceURI>{PDFUA}</schema:namespaceURI></rdf:li>
<rdf:li rdf:parseType="Resource"><schema:namespaceURI>urn:SECRET3</schema:namespaceURI></rdf:li>
</rdf:Bag></extension:schemas>
</rdf:Description></rdf:RDF></x:xmpmeta>"""


def build_described_stack(claims, *cases):
    stack = build_stack(*cases)
    stack.root.Metadata = stack.pdf.make_stream((PACKET % claims).encode(), Type=Name.Metadata)
    stack.pdf.docinfo = stack.add(Title="SECRET3", Author="SECRET3", Case="SECRET3", Creator="Scanner")
    return stack


def cut_stack(stack, tmp_path, pages=(1, 2)):
    part_path = write_part(stack.save(tmp_path / "stack.pdf", fix_metadata_version=False), pages)
    assert find_marked_pages(part_path) == list(pages)
    return pikepdf.open(part_path)


@pytest.mark.parametrize("version", "123")
def test_part_keeps_pdfa_level_software_and_dates(tmp_path, version):
    with cut_stack(build_described_stack(f'a:part="{version}" a:conformance="B"'), tmp_path) as part:
        metadata = part.open_metadata()
        assert metadata.pdfa_status == f"{version}B"
        assert metadata["xmp:CreateDate"] == "2026-03-16T10:00:00Z"
        assert metadata["xmp:CreatorTool"] == part.docinfo.Creator == "Scanner"
        assert "dc:title" not in metadata


def test_pdfua_part_has_its_own_title_and_the_schema_declaration(tmp_path):
    stack = build_described_stack('a:part="2" a:conformance="A" ua:part="1"', "structure_tree")
    stack.root.ViewerPreferences = Dictionary(DisplayDocTitle=True, PrintPageRange=[3, 3])
    with cut_stack(stack, tmp_path) as part:
        metadata = part.open_metadata()
        assert metadata[f"{{{PDFUA}}}part"] == "1"
        assert metadata["dc:title"] == part.docinfo.Title == "Pages 1-2"
        assert dict(part.Root.ViewerPreferences) == {"/DisplayDocTitle": True}
        assert f"namespaceURI>{PDFUA}<".encode() in part.Root.Metadata.read_bytes()


def test_pdfua_claim_is_dropped_from_a_part_that_skips_a_heading_level(tmp_path):
    stack = build_described_stack('ua:part="1"', "structure_tree")
    first, second, *_ = stack.root.StructTreeRoot.K.K
    first.S, second.S = Name.H1, Name.H2
    for pages, expected in [([1, 2], True), ([2], False)]:
        with cut_stack(stack, tmp_path, pages) as part:
            assert (f"{{{PDFUA}}}part" in part.open_metadata()) == expected


def test_each_pdfx_part_has_the_version_a_title_and_its_own_document_id(tmp_path):
    stack = build_described_stack('px:GTS_PDFXVersion="PDF/X-4"')
    stack.pdf.docinfo.GTS_PDFXVersion, stack.pdf.docinfo.Trapped = "PDF/X-4", Name("/False")
    document_ids = set()
    for page in (1, 2):
        with cut_stack(stack, tmp_path, [page]) as part:
            metadata = part.open_metadata()
            assert metadata[f"{{{PDFX}}}GTS_PDFXVersion"] == part.docinfo.GTS_PDFXVersion == "PDF/X-4"
            assert (part.docinfo.Title, part.docinfo.Trapped) == (f"Page {page}", Name("/False"))
            document_ids.add(metadata["xmpMM:DocumentID"])
    assert len(document_ids) == 2


@pytest.mark.parametrize("packet", [b"", b"<a><SECRET3", b"\xff\xfe SECRET3"])
def test_malformed_xmp_is_left_out(tmp_path, packet):
    stack = build_stack()
    stack.root.Metadata = stack.pdf.make_stream(packet)
    with cut_stack(stack, tmp_path) as part:
        assert "/Metadata" not in part.Root
