"""Copies the document metadata that is true of every part and describes no document's content."""

import hashlib
import re
import uuid
from collections.abc import Sequence
from copy import deepcopy

import pikepdf
from lxml import etree
from pikepdf import Dictionary, Name, Pdf, Stream, String

from fusekit.data.documents.pdf_objects import get_dictionaries, get_dictionary

NAMESPACES = {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "pdf": "http://ns.adobe.com/pdf/1.3/",
    "pdfaid": "http://www.aiim.org/pdfa/ns/id/",
    "pdfaExtension": "http://www.aiim.org/pdfa/ns/extension/",
    "pdfaSchema": "http://www.aiim.org/pdfa/ns/schema#",
    "pdfuaid": "http://www.aiim.org/pdfua/ns/id/",
    "pdfx": "http://ns.adobe.com/pdfx/1.3/",
    "pdfxid": "http://www.npes.org/pdfx/ns/id/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpMM": "http://ns.adobe.com/xap/1.0/mm/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
}
PDFX_KEYS = ("GTS_PDFXVersion", "GTS_PDFXConformance")
INFO_KEYS = ("Producer", "Creator", "CreationDate", "ModDate", "Trapped", *PDFX_KEYS)
XMP_PROPERTIES = {
    "dc": ("format", "language"),
    "pdf": ("Producer", "PDFVersion", "Trapped"),
    "pdfaid": ("part", "conformance", "amd", "corr", "rev"),
    "pdfuaid": ("part", "amd", "corr", "rev"),
    "pdfx": PDFX_KEYS,
    "pdfxid": PDFX_KEYS,
    "xmp": ("CreatorTool", "CreateDate", "ModifyDate", "MetadataDate"),
    "xmpMM": ("VersionID", "RenditionClass"),
    "xmpRights": ("Marked",),
}
"""An allowlist: a merged file has the title, author, keywords and history of one of its documents."""
PACKET = b'<?xpacket begin="\xef\xbb\xbf" id="W5M0MpCehiHzreSzNTczkc9d"?>\n%s\n<?xpacket end="w"?>'


class SharedMetadata:
    """The allowlisted entries of a PDF's XMP packet and document information dictionary."""

    def __init__(self, source: Pdf) -> None:
        info = get_dictionary(source.trailer, "/Info")
        self._info = {
            f"/{key}": value.unparse(True)
            for key in INFO_KEYS
            if isinstance(value := info.get(f"/{key}"), String | Name)
        }
        self._packet = _parse_packet(source.Root.get("/Metadata"))
        self._properties = _select_properties(self._packet)
        self._source_id = hashlib.sha256(etree.tostring(self._packet)).hexdigest()

    def write_metadata(self, part: Pdf, indices: Sequence[int]) -> None:
        """Add the metadata to `part`, which has the source's pages at the 0-based `indices`."""
        properties = dict(self._properties)
        # PDF/UA-2 also requires structure destinations, which a part does not keep.
        pdfua_part = self._properties.get(_expand("pdfuaid:part"))
        if pdfua_part is None or (pdfua_part.text or "").strip() != "1" or not _has_accessible_tags(part):
            properties = {tag: node for tag, node in properties.items() if _get_prefix(tag) != "pdfuaid"}
        prefixes = set(map(_get_prefix, properties))
        info = {key: pikepdf.Object.parse(value) for key, value in self._info.items()}
        is_pdfx = "/GTS_PDFXVersion" in info or bool(prefixes & {"pdfx", "pdfxid"})
        packet = etree.Element(_expand("x:xmpmeta"), nsmap={"x": NAMESPACES["x"]})
        description = etree.SubElement(
            etree.SubElement(packet, _expand("rdf:RDF"), nsmap={"rdf": NAMESPACES["rdf"]}),
            _expand("rdf:Description"),
            {_expand("rdf:about"): ""},
            nsmap={prefix: NAMESPACES[prefix] for prefix in (*XMP_PROPERTIES, "pdfaExtension")},
        )
        description.extend(map(deepcopy, properties.values()))
        # PDF/UA and PDF/X require a title, and PDF/X a document ID. The source's are not the part's.
        if is_pdfx or "pdfuaid" in prefixes:
            first, last = indices[0] + 1, indices[-1] + 1
            title = f"Page {first}" if first == last else f"Pages {first}-{last}"
            _append_path(description, "dc:title", "rdf:Alt", "rdf:li").text = title
            description[-1][0][0].set("{http://www.w3.org/XML/1998/namespace}lang", "x-default")
            if info:
                info["/Title"] = String(title)
        if is_pdfx:
            document_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{self._source_id}{list(indices)}")
            _append_path(description, "xmpMM:DocumentID").text = f"uuid:{document_id}"
        if schemas := self._select_schemas({_get_prefix(node.tag) for node in description}):
            _append_path(description, "pdfaExtension:schemas", "rdf:Bag").extend(schemas)
        if info:
            part.trailer.Info = part.make_indirect(Dictionary(info))
        if properties:
            etree.cleanup_namespaces(packet)
            content = PACKET % etree.tostring(packet, encoding="utf-8")
            part.Root.Metadata = part.make_stream(content, Type=Name.Metadata, Subtype=Name.XML)

    def _select_schemas(self, prefixes: set[str]) -> list[etree._Element]:
        """Return the declarations that PDF/A requires for namespaces that it does not predefine."""
        # The pdfx namespace also holds user-defined properties, which its declaration would list.
        namespaces = {NAMESPACES[prefix] for prefix in prefixes - {"pdfx"}}
        namespace_path = "string(.//pdfaSchema:namespaceURI | .//@pdfaSchema:namespaceURI)"
        return [
            deepcopy(schema)
            for schema in self._packet.iterfind(".//pdfaExtension:schemas/rdf:Bag/rdf:li", NAMESPACES)
            if schema.xpath(namespace_path, namespaces=NAMESPACES).strip() in namespaces
        ]


def _has_accessible_tags(part: Pdf) -> bool:
    """Check what a cut can break in PDF/UA-1: `part` is tagged, and its headings skip no level."""
    root = get_dictionary(part.Root, "/StructTreeRoot")
    pending, visited, level = get_dictionaries(root, "/K")[::-1], set(), 0
    while pending:
        element = pending.pop()
        if not isinstance(role := element.get("/S"), Name) or element.objgen in visited:
            continue
        visited.add(element.objgen)
        if match := re.fullmatch(rb"/H(\d+)", get_dictionary(root, "/RoleMap").get(role, role).unparse()):
            if int(match[1]) > level + 1:
                return False
            level = int(match[1])
        pending += get_dictionaries(element, "/K")[::-1]
    return bool(visited)


def _parse_packet(stream: object) -> etree._Element:
    """Return the XMP root element, or an empty element if `stream` is missing or malformed."""
    parser = etree.XMLParser(recover=True, resolve_entities=False, remove_comments=True)
    try:
        root = etree.fromstring(stream.read_bytes(), parser) if isinstance(stream, Stream) else None
    except (pikepdf.PdfError, etree.XMLSyntaxError):
        root = None
    return etree.Element("empty") if root is None else root


def _select_properties(packet: etree._Element) -> dict[str, etree._Element]:
    """Return the allowlisted top-level properties by tag. XMP may write one as an element or an attribute."""
    tags = {_expand(f"{prefix}:{name}") for prefix, names in XMP_PROPERTIES.items() for name in names}
    properties = {}
    for description in packet.xpath("//rdf:RDF/rdf:Description", namespaces=NAMESPACES):
        for tag in sorted(tags.intersection(description.attrib)):
            properties[tag] = etree.Element(tag)
            properties[tag].text = description.get(tag)
        properties |= {node.tag: node for node in description if node.tag in tags}
    return properties


def _expand(name: str) -> str:
    prefix, local_name = name.split(":")
    return f"{{{NAMESPACES[prefix]}}}{local_name}"


def _get_prefix(tag: str) -> str:
    return next(prefix for prefix, namespace in NAMESPACES.items() if tag.startswith(f"{{{namespace}}}"))


def _append_path(parent: etree._Element, *names: str) -> etree._Element:
    """Append nested elements to `parent`, and return the innermost."""
    for name in names:
        parent = etree.SubElement(parent, _expand(name))
    return parent
