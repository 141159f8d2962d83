"""Every interface leaves a file whole if its parts would lose an attachment or a signature."""

import json

import pikepdf
import pytest
from fastapi.testclient import TestClient

from fusekit.apps.serve.app import create_app
from tests.apps.split.stacks import get_labelled_ranges, make_document, write_stack


@pytest.fixture(params=["its attachment factur-x.xml", "its digital signature"])
def stack(request, tmp_path):
    """Return the path of a PDF with two documents, and what cutting it would lose."""
    path = write_stack(
        tmp_path / "inbox/stack.pdf", [*make_document("invoice", 70), *make_document("letter", 71)]
    )
    with pikepdf.open(path, allow_overwriting_input=True) as pdf:
        if "attachment" in request.param:
            pdf.attachments["factur-x.xml"] = pikepdf.AttachedFileSpec(pdf, b"<a/>", filename="factur-x.xml")
        else:
            field = pikepdf.Dictionary(FT=pikepdf.Name.Sig, T="signature", V={"/ByteRange": [0, 1, 2, 3]})
            pdf.Root.AcroForm = pikepdf.Dictionary(Fields=[pdf.make_indirect(field)])
        pdf.save()
    return path, request.param


def test_python_http_and_cli_return_one_unsure_part(run, classifier, stack, cli, tmp_path):
    path, loss = stack
    files = [("file", (file.name, file.read_bytes())) for file in (path, path.with_suffix(".txt"))]
    result = cli("split", run, path, "--to", tmp_path / "parts", "--format", "jsonl")
    client = TestClient(create_app(classifier, token="secret"), headers={"Authorization": "Bearer secret"})
    served = client.post("/split", files=files).json()
    for parts in (classifier.split(path), served, [*map(json.loads, result.stdout.splitlines())]):
        assert get_labelled_ranges(parts) == [(1, 3, None)]
        assert parts[0]["reason"] == f"not cut into page 1, pages 2-3: the parts would lose {loss}"
    assert [file.read_bytes() for file in tmp_path.glob("parts/*.pdf")] == [path.read_bytes()]


def test_sort_files_the_whole_file_as_unsure(run, stack, cli, tmp_path):
    path, _ = stack
    cli("sort", run, path.parent, "--to", tmp_path / "sorted", "--split")
    assert list(tmp_path.glob("sorted/**/*.pdf")) == [tmp_path / "sorted/unsure/stack.pdf"]
    assert (tmp_path / "sorted/unsure/stack.pdf").read_bytes() == path.read_bytes()
