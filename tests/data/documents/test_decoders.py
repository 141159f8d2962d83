"""Tests of the `decoders` registry, with the formats of `memo_plugin`."""

import time
from contextlib import closing

import pandas as pd
import pytest
from PIL import Image
from starlette.testclient import TestClient

import fusekit
from fusekit import Entry, File, InputError, Word
from fusekit.apps.review.app import create_app as create_review_app
from fusekit.apps.review.options import ReviewOptions
from fusekit.apps.review.session import ReviewSession
from fusekit.apps.serve.app import create_app
from fusekit.core.registry import get_plugin_registry
from fusekit.data.documents import Document, get_decoding_version
from fusekit.testing import check_decoder
from tests.data.documents import memo_plugin
from tests.data.documents.factories import encode_image, make_pdf, make_printed_page
from tests.data.documents.memo_plugin import SIGNATURE, MemoDecoder, MemoReader
from tests.factories import WORDS, frozen_config, make_page

BUILTIN_SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .tif .tiff .webp .bmp .gif .jp2 .j2k .jpf .jpx .heic .heif .pdf".split()  # noqa: SIM905
)


@pytest.fixture(autouse=True)
def isolated_registry():
    get_plugin_registry.cache_clear()
    yield
    get_plugin_registry.cache_clear()


@pytest.fixture
def installed_plugin():
    fusekit.register_hooks(memo_plugin)


def make_boxed_file(image):
    return SIGNATURE + encode_image(image, "PNG", dpi=(600, 600))


def make_decoder(reader_methods=None, **attributes):
    """Return a subclass of `MemoDecoder` with overridden `attributes` and `reader_methods`."""
    reader_class = type("CustomReader", (MemoReader,), reader_methods or {})
    attributes.setdefault("open", lambda self, stream: reader_class(stream.read().decode()))
    return type("CustomDecoder", (MemoDecoder,), attributes)


def write_memos(directory, seeds):
    for label in WORDS:
        (directory / label).mkdir(parents=True)
        for seed in seeds:
            (directory / label / f"{label}{seed}.memo").write_text(make_page(label, seed)[1])
    return directory


def test_suffixes_follow_registry():
    assert fusekit.DOCUMENT_SUFFIXES == fusekit.get_document_suffixes() == BUILTIN_SUFFIXES
    fusekit.register_hooks(memo_plugin)
    assert {".memo", ".boxed"} == fusekit.DOCUMENT_SUFFIXES - BUILTIN_SUFFIXES
    assert fusekit.DOCUMENT_SUFFIXES.issuperset({".memo", ".pdf"})
    assert fusekit.get_document_suffixes(multipage_only=True) == {".pdf", ".tif", ".tiff", ".memo"}


@pytest.mark.usefixtures("installed_plugin")
@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        (b"dear sir", "a.MEMO", "memo"),
        (make_boxed_file(Image.new("L", (8, 8))), "a.png", "boxed"),
        (encode_image(Image.new("L", (8, 8)), "PNG"), "a.boxed", "image"),
        (encode_image(Image.new("L", (8, 8)), "TIFF"), "", "tiff"),
        (make_pdf(), "a.jpg", "pdf"),
    ],
    ids=["suffix", "signature", "wrong signature", "tiff", "pdf"],
)
def test_decoder_is_selected_by_signature_or_else_suffix(content, name, expected):
    with Document(File(content, name)) as document:
        assert document.decoder_name == expected


def test_plugin_takes_precedence_over_builtin_decoder():
    fusekit.register("decoders", "replacement", make_decoder(signatures=(b"%PDF-",)))
    with Document(File(make_pdf())) as document:
        assert document.decoder_name == "replacement"


@pytest.mark.usefixtures("installed_plugin")
def test_plugin_image_is_converted_downscaled_and_rotated():
    source = make_printed_page().resize((1520, 2000)).rotate(-90, expand=True).convert("LA")
    with Document(File(make_boxed_file(source))) as document:
        view = document.render_view(0)
        assert (view.image.mode, view.image.size, view.rotation) == ("L", (760, 1000), 90)
        assert view.image.info["dpi"] == pytest.approx((300, 300), abs=0.1)
        assert document.read_text_layer(0, 90) is None


@pytest.mark.usefixtures("installed_plugin")
def test_plugin_text_layer_replaces_ocr(tmp_path):
    (tmp_path / "a.memo").write_text("dear sir\nthank you\fsecond page")
    pages = [(page["source"], page["text"]) for page in fusekit.read(tmp_path)]
    assert pages == [("text layer", "dear sir\nthank you"), ("text layer", "second page")]


def test_page_with_words_and_empty_image_is_not_blank():
    fusekit.register("decoders", "custom", make_decoder({"render_page": lambda *_: Image.new("L", (9, 9))}))
    with Document(File(b"dear sir\f", "a.memo")) as document:
        assert [document.render_view(index).is_blank for index in (0, 1)] == [False, True]


@pytest.mark.usefixtures("installed_plugin")
@pytest.mark.parametrize(
    ("content", "message"), [(b"\xff", "damaged"), (b"\f" * 5000, "5,000 pages")], ids=["corrupt", "too long"]
)
def test_plugin_failure_is_input_error(content, message):
    with pytest.raises(InputError, match=message):
        Document(File(content, "a.memo"))


def test_broken_decoder_is_skipped_with_one_warning(capsys):
    class BrokenPlugin:
        @fusekit.hookimpl
        def fusekit_components(self):
            return [Entry("decoders", "broken", "missing_decoder_module:Decoder")]

    fusekit.register_hooks(BrokenPlugin())
    assert fusekit.get_document_suffixes() == BUILTIN_SUFFIXES
    Document(File(make_pdf())).close()
    assert capsys.readouterr().err.count('Skipped the decoder "broken"') == 1


def test_decoder_version_affects_only_its_own_files():
    pdf, memo = File(make_pdf()), File(b"dear sir", "a.memo")
    pdf_versions, memo_versions = {get_decoding_version(pdf)}, {get_decoding_version(memo)}
    for version in ("1", "2", "2"):
        decoder = make_decoder(cache_version=1, version=lambda self, version=version: version)
        fusekit.register("decoders", "custom", decoder)
        pdf_versions.add(get_decoding_version(pdf))
        memo_versions.add(get_decoding_version(memo))
    assert (len(pdf_versions), len(memo_versions)) == (1, 3)


@pytest.mark.usefixtures("installed_plugin")
@pytest.mark.parametrize("columns", [None, {"page": "{id}.memo"}])
def test_table_column_of_plugin_files_is_image_input(tmp_path, columns):
    (tmp_path / "a.memo").write_text("dear sir")
    frame = pd.DataFrame({"id": ["a"]} if columns else {"page": ["a.memo"]})
    assert fusekit.read_frame(frame, name="t", base=tmp_path, columns=columns).inputs == {"image": "image"}


@pytest.mark.usefixtures("installed_plugin")
def test_plugin_files_are_trained_predicted_sorted_served_and_suggested(tmp_path):
    data, inbox = write_memos(tmp_path / "data", range(10)), write_memos(tmp_path / "inbox", [50])
    expected = {f"{label}50.memo": label for label in WORDS}
    classifier = fusekit.train(frozen_config(), data=data, out=tmp_path / "run")
    assert len(classifier.run.split) == 30
    assert [prediction.guess for prediction in classifier.predict(inbox)] == list(WORDS)

    fusekit.sort(classifier, inbox, tmp_path / "sorted", min_confidence=0)
    assert {path.name: path.parent.name for path in (tmp_path / "sorted").rglob("*.memo")} == expected

    uploads = [("file", (path.name, path.read_bytes())) for path in inbox.rglob("*.memo")]
    with TestClient(create_app(classifier), base_url="http://localhost") as client:
        predictions = client.post("/predict?min_confidence=0", files=uploads).raise_for_status().json()
    assert {prediction["path"]: prediction["label"] for prediction in predictions} == expected

    assert len(fusekit.suggest(inbox, config=frozen_config(), count=3)) == 3


@pytest.mark.usefixtures("installed_plugin")
def test_multipage_plugin_file_is_filed_whole_when_splitting(tmp_path, trained):
    content = "\f".join(make_page(label, 50)[1] for label in WORDS)
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/stack.memo").write_text(content)
    fusekit.sort(trained, tmp_path / "inbox", tmp_path / "sorted", split=True, min_confidence=0)
    assert [path.read_text() for path in (tmp_path / "sorted/unsure").rglob("*.memo")] == [content]


@pytest.mark.usefixtures("installed_plugin")
def test_plugin_files_are_previewed_and_labelled_in_review(tmp_path, trained):
    inbox, output_directory = write_memos(tmp_path / "inbox", [50]), tmp_path / "sorted"
    with (
        closing(ReviewSession(inbox, output_directory, ReviewOptions(run=trained))) as session,
        TestClient(create_review_app(session), base_url="http://localhost") as client,
    ):
        deadline = time.monotonic() + 300
        while (state := client.post("/api/state", json={"limit": 99}).json())["behind"]:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        document, *remaining = (document for group in state["groups"] for document in group["documents"])
        assert len(remaining) == 2
        assert client.get(f"/api/thumbnails/{document['id']}").headers["content-type"] == "image/jpeg"
        request = {"seen": {document["id"]: document["decision"]}, "to": "letter"}
        client.post("/api/place", json=request).raise_for_status()
    assert len(list((output_directory / "letter").glob("*.memo"))) == 1


@pytest.mark.parametrize(
    ("decoder", "name", "content"),
    [
        ("pdf", "a.pdf", make_pdf(copies=2)),
        ("tiff", "a.tif", encode_image(Image.new("L", (8, 8)), "TIFF")),
        ("image", "a.png", encode_image(Image.new("L", (8, 8)), "PNG")),
        (MemoDecoder, "a.memo", b"dear sir\fsecond page"),
        (memo_plugin.BoxedDecoder, "a.boxed", make_boxed_file(Image.new("L", (8, 8)))),
    ],
    ids=["pdf", "tiff", "image", "memo", "boxed"],
)
def test_check_decoder_accepts_valid_decoders(tmp_path, decoder, name, content):
    (tmp_path / name).write_bytes(content)
    check_decoder(decoder, [tmp_path / name])


def read_words_sequentially(reader, index):
    return [Word(reader.pages.pop(0).split()[0], (0, 0, 1, 1))]


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        (make_decoder(suffixes=("memo",)), "lower-case extensions"),
        (make_decoder(suffixes=".memo"), "Use a tuple"),
        (make_decoder(signatures=(b"MEMO",)), "`accepts` is false"),
        (make_decoder(accepts=lambda *_: True), "true for a PNG"),
        (make_decoder(multipage=False), "multipage = True"),
        (make_decoder(open=lambda *_: []), "must return a fusekit.PageReader"),
        (make_decoder({"render_page": lambda *_: b""}), "must return a PIL image"),
        (make_decoder({"read_words": lambda *_: [Word("a", (0, 0, 30, 12))]}), "box"),
        (
            make_decoder(
                {"render_page": lambda *_: Image.new("L", (8, 8)), "read_words": read_words_sequentially}
            ),
            "reverse page order",
        ),
    ],
)
def test_check_decoder_reports_contract_violation(tmp_path, decoder, message):
    (tmp_path / "a.memo").write_text("dear sir\fsecond page")
    with pytest.raises(AssertionError, match=message):
        check_decoder(decoder, [tmp_path / "a.memo"])
