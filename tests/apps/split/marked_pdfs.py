"""Three-page PDFs whose pages share objects. Whatever belongs to page N alone holds the marker `SECRETN`."""

import warnings

import pikepdf
from pikepdf import Array, Dictionary, Name, String

HELVETICA = {"/Type": Name.Font, "/Subtype": Name.Type1, "/BaseFont": Name.Helvetica}
BOX = [0, 0, 200, 200]
SHARING_CASES = {}


class MarkedPdf:
    """All pages use `resources`, which holds the font /F."""

    def __init__(self):
        self.pdf = pikepdf.new()
        self.root = self.pdf.Root
        self.resources = self.add(Font={"/F": self.pdf.make_indirect(Dictionary(HELVETICA))}, XObject={})
        self.pages = [self.pdf.add_blank_page(page_size=BOX[2:]).obj for _ in range(3)]
        self.markers = [f"SECRET{number}" for number in (1, 2, 3)]
        for index, page, marker in self:
            page.Resources, page.Annots = self.resources, []
            page.Contents = self.pdf.make_stream(show_text(marker, 180))
            self.resources.XObject[f"/X{index}"] = self.add_form(show_text(marker, 160))
            self.append_content(page, f"/X{index} Do")

    def __iter__(self):
        return zip(range(3), self.pages, self.markers, strict=True)

    def add(self, **entries):
        return self.pdf.make_indirect(Dictionary(**entries))

    def add_form(self, content, **entries):
        entries = {"Subtype": Name.Form, "BBox": BOX, "Resources": self.resources} | entries
        return self.pdf.make_stream(
            content, **{key: value for key, value in entries.items() if value is not None}
        )

    def add_resource(self, category, name, value):
        if category not in self.resources:
            self.resources[category] = Dictionary()
        self.resources[category][name] = value

    def append_content(self, page, content):
        page.Contents.write(page.Contents.read_bytes() + f"\nq {content} Q".encode())

    def add_annotation(self, page, subtype, marker, **entries):
        appearance = {"/N": self.add_form(show_text(marker, 100))}
        entries = {"Subtype": subtype, "Rect": BOX, "F": 4, "P": page, "AP": appearance} | entries
        page.Annots.append(annotation := self.add(Contents=marker, **entries))
        return annotation

    def add_fields(self, **entries):
        """Add a text field on each page, under one parent."""
        parent = self.add(T="form", FT=Name.Tx, Kids=[], **entries)
        for _, page, marker in self:
            parent.Kids.append(
                self.add_annotation(page, Name.Widget, marker, T=marker, V=marker, Parent=parent)
            )
        self.root.AcroForm = self.add(Fields=[parent], DA="/F 9 Tf", DR=self.resources, CO=list(parent.Kids))
        return parent

    def save(self, path, **options):
        with warnings.catch_warnings(action="ignore", category=pikepdf.PageCopyWarning):
            self.pdf.save(path, **options)
        return path


def show_text(text, y):
    return f"BT /F 12 Tf 10 {y} Td ({text}) Tj ET".encode()


def register_case(function):
    SHARING_CASES[function.__name__.removeprefix("share_")] = function
    return function


@register_case
def share_inherited_resources(stack):
    stack.root.Pages.Resources = stack.resources
    for page in stack.pages:
        del page.Resources


@register_case
def share_nested_forms(stack):
    for index, page, marker in stack:
        stack.add_resource(
            "/XObject", f"/Inner{index}", stack.add_form(show_text(marker, 140), Resources=None)
        )
        stack.add_resource("/XObject", f"/Outer{index}", stack.add_form(b"/Inner%d Do" % index))
        stack.append_content(page, f"/Outer{index} Do")


@register_case
def share_form_without_resources(stack):
    """One form draws a different /Body on each page, from that page's resources."""
    template = stack.add_form(b"/Body Do", Resources=None)
    for _, page, marker in stack:
        forms = {**dict(stack.resources.XObject), "/Template": template}
        page.Resources = Dictionary(Font=stack.resources.Font, XObject=forms)
        page.Resources.XObject.Body = stack.add_form(show_text(marker, 130))
        stack.append_content(page, "/Template Do")


@register_case
def share_patterns_and_shadings(stack):
    for index, page, marker in stack:
        tiling = {"PatternType": 1, "PaintType": 1, "TilingType": 1, "XStep": 200, "YStep": 200}
        stack.add_resource(
            "/Pattern", f"/P{index}", stack.add_form(show_text(marker, 20), Subtype=None, **tiling)
        )
        function = {"/FunctionType": 2, "/Domain": [0, 1], "/N": index + 1}
        shading = stack.add(ShadingType=2, ColorSpace=Name.DeviceGray, Coords=[0, 0, 9, 0], Function=function)
        shading.Note = marker
        stack.add_resource("/Shading", f"/S{index}", shading)
        stack.append_content(page, f"/Pattern cs /P{index} scn 0 0 200 50 re f /S{index} sh")


@register_case
def share_color_spaces(stack):
    for index, page, marker in stack:
        for name in (f"/C{index}", f"/Inline{index}"):
            stack.add_resource("/ColorSpace", name, Array([Name.Indexed, Name.DeviceGray, 6, String(marker)]))
        image = f"9 0 0 9 50 0 cm BI /W 1 /H 1 /BPC 8 /CS /Inline{index} ID \x06 EI"
        stack.append_content(page, f"/C{index} cs 6 sc 20 0 9 9 re f {image}")


@register_case
def share_soft_masks(stack):
    for index, page, marker in stack:
        group = stack.add_form(show_text(marker, 60), Group={"/S": Name.Transparency})
        stack.add_resource("/ExtGState", f"/G{index}", Dictionary(SMask={"/S": Name.Alpha, "/G": group}))
        stack.append_content(page, f"/G{index} gs 0 50 200 30 re f")


@register_case
def share_type3_font(stack):
    glyphs = {
        f"/g{index}": stack.pdf.make_stream(b"200 0 d0 /X%d Do %% %s" % (index, marker.encode()))
        for index, _, marker in stack
    }
    font = Dictionary(Type=Name.Font, Subtype=Name.Type3, FontBBox=BOX, FontMatrix=[0.005, 0, 0, 0.005, 0, 0])
    font.Encoding = Dictionary(Differences=[65, *map(Name, glyphs)])
    font.FirstChar, font.LastChar, font.Widths = 65, 67, [200] * 3
    font.CharProcs, font.Resources = Dictionary(glyphs), stack.resources
    stack.add_resource("/Font", "/T3", font)
    for index, page, _ in stack:
        text = f"/T3 100 Tf q /F 9 Tf BT (ABC) Tj ET Q BT 100 0 Td [({'ABC'[index]})] TJ ET"
        stack.append_content(page, text)


@register_case
def share_fonts_and_properties(stack):
    for index, page, marker in stack:
        name = pikepdf.Object.parse(b"/#e9#20%d" % index)
        stack.add_resource("/Font", name, Dictionary(HELVETICA | {"/Name": Name(f"/{marker}")}))
        stack.add_resource("/Properties", f"/M{index}", Dictionary(ActualText=marker))
        stack.append_content(page, f"/Span /M{index} BDC BT /#e9#20{index} 9 Tf 150 9 Td (text) Tj ET EMC")


@register_case
def share_field_parent(stack):
    stack.add_fields()


@register_case
def share_inherited_field_value(stack):
    del stack.add_fields(V=stack.markers[2]).Kids[2].V


@register_case
def share_radio_group(stack):
    group = stack.add(T="choice", FT=Name.Btn, Ff=1 << 15, V=Name.SECRET2, Opt=stack.markers, Kids=[])
    for _, page, marker in stack:
        states = {"/N": {f"/{marker}": stack.add_form(show_text(marker, 80))}}
        state = Name.SECRET2 if marker == "SECRET2" else Name.Off
        group.Kids.append(stack.add_annotation(page, Name.Widget, marker, Parent=group, AP=states, AS=state))
    stack.root.AcroForm = Dictionary(Fields=[group])


@register_case
def share_stale_parent_references(stack):
    """As PDFium merges files: no /AcroForm, and /Parent keeps an object number of the unmerged file."""
    widgets = [
        stack.add_annotation(page, Name.Widget, marker, FT=Name.Tx, T=marker, V=marker)
        for _, page, marker in stack
    ]
    for index, page, marker in stack:
        other = widgets[index - 1]
        stack.add_annotation(page, Name.Widget, marker, Parent=other)
        stack.add_annotation(page, Name.Widget, marker, Parent=other.AP.N)
        stack.add_annotation(page, Name.Popup, marker, Parent=other.AP)
        stack.add_annotation(page, Name.Popup, marker, Parent=other.AP.N)


@register_case
def share_xfa(stack):
    stack.add_fields()
    stack.root.AcroForm.XFA = ["datasets", stack.pdf.make_stream(" ".join(stack.markers).encode())]


@register_case
def share_links_and_actions(stack):
    fields = list(stack.add_fields().Kids)
    destinations = pikepdf.NameTree.new(stack.pdf)
    stack.root.Names = Dictionary(Dests=destinations.obj)
    stack.root.OpenAction = [stack.pages[1], Name.Fit]
    for _, target, target_marker in stack:
        destinations[target_marker] = Array([target, Name.Fit])
        for _, page, marker in stack:
            stack.add_annotation(page, Name.Link, marker, Dest=[target, Name.XYZ, None, 50, None])
            stack.add_annotation(page, Name.Link, marker, A={"/S": Name.GoTo, "/D": target_marker})
    for _, page, marker in stack:
        reset = {"/S": Name.ResetForm, "/Fields": fields, "/Next": {"/S": Name.Hide, "/T": fields}}
        stack.add_annotation(page, Name.Link, marker, A=reset)
        page.AA = Dictionary(O=reset)


@register_case
def share_popups_and_replies(stack):
    notes = [stack.add_annotation(page, Name.Text, marker) for _, page, marker in stack]
    for index, page, marker in stack:
        notes[index].IRT = notes[index - 1]
        notes[index - 1].Popup = stack.add_annotation(page, Name.Popup, marker, Parent=notes[index - 1])


@register_case
def share_article_beads(stack):
    thread = stack.add(I={"/Title": " ".join(stack.markers)})
    beads = [stack.add(T=thread, P=page, R=BOX) for page in stack.pages]
    stack.root.Threads, thread.F = [thread], beads[0]
    for index, page, marker in stack:
        page.B, beads[index].V, beads[index - 1].N = [beads[index]], beads[index - 1], beads[index]
        stack.add_annotation(page, Name.Link, marker, A={"/S": Name.Thread, "/D": thread})


@register_case
def share_structure_tree(stack):
    root = stack.add(Type=Name.StructTreeRoot, ParentTree=stack.add(Nums=[]))
    document = stack.add(S=Name.Document, P=root, K=[], T=" ".join(stack.markers))
    spanning = stack.add(S=Name.P, P=document, K=[], Pg=stack.pages[0], ActualText=" ".join(stack.markers))
    stack.root.StructTreeRoot, stack.root.MarkInfo, root.K = root, Dictionary(Marked=True), document
    for index, page, marker in stack:
        figure = stack.add(S=Name.Figure, P=document, Pg=page, K=0, Alt=marker, ID=marker)
        document.K.append(figure)
        spanning.K.append(Dictionary(Type=Name.MCR, Pg=page, MCID=1) if index else 1)
        page.StructParents = index
        root.ParentTree.Nums.extend([index, Array([figure, spanning])])
        stack.append_content(page, "/Figure <</MCID 0>> BDC EMC /P <</MCID 1>> BDC EMC")
    document.K.append(spanning)


@register_case
def share_optional_content(stack):
    layers = [stack.add(Type=Name.OCG, Name=marker) for marker in stack.markers]
    order = [[marker, layer] for marker, layer in zip(stack.markers, layers, strict=True)]
    stack.root.OCProperties = Dictionary(
        OCGs=layers, D={"/OFF": layers, "/Order": order, "/RBGroups": [layers]}
    )
    for index, page, marker in stack:
        stack.add_resource("/Properties", f"/L{index}", layers[index])
        stack.append_content(page, f"/OC /L{index} BDC 170 170 30 30 re f EMC")
        membership = Dictionary(Type=Name.OCMD, OCGs=[layers[index]])
        stack.add_resource("/XObject", f"/Hidden{index}", stack.add_form(b"0 0 99 99 re f", OC=membership))
        stack.append_content(page, f"/Hidden{index} Do")
        stack.add_annotation(
            page, Name.Link, marker, A={"/S": Name.SetOCGState, "/State": [Name.ON, *layers]}
        )


@register_case
def share_private_data_and_thumbnail(stack):
    everything = stack.pdf.make_stream(" ".join(stack.markers).encode())
    for index, page, _ in stack:
        page.Thumb, page.Custom = everything, everything
        page.PieceInfo = stack.resources.XObject[f"/X{index}"].PieceInfo = Dictionary(
            App={"/Private": everything}
        )
        stack.resources.XObject[f"/X{index}"].Custom = [other.Contents for other in stack.pages]


@register_case
def share_outline(stack):
    with stack.pdf.open_outline() as outline:
        items = outline.root
        for index, _, marker in stack:
            items.append(item := pikepdf.OutlineItem(marker, index))
            items = item.children


@register_case
def share_metadata(stack):
    with stack.pdf.open_metadata() as metadata:
        metadata.update({"dc:title": " ".join(stack.markers), "pdfaid:part": "2", "pdfaid:conformance": "B"})
    for index, page, _ in stack:
        page.Metadata = stack.resources.XObject[f"/X{index}"].Metadata = stack.root.Metadata


@register_case
def share_page_attachments(stack):
    for _, page, marker in stack:
        stack.pdf.attachments[marker] = pikepdf.AttachedFileSpec(stack.pdf, marker.encode(), filename=marker)
        stack.add_annotation(page, Name.FileAttachment, marker, FS=stack.pdf.attachments[marker].obj)
