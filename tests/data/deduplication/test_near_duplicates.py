import io
import random
from collections import defaultdict

import pytest
from PIL import Image, ImageDraw, ImageFont

import fusekit
from fusekit import Dataset, File, Record
from fusekit.data import documents
from fusekit.data.deduplication.duplicates import (
    assign_groups,
    filter_unseen,
    identify_samples,
    serialize_hashes,
)
from tests.factories import WORDS, frozen_config, make_page, make_scans


def encode_page(page, image_format="PNG", scale=1.0, rotation=0, **options):
    stream = io.BytesIO()
    page = page.resize((int(page.width * scale), int(page.height * scale))).rotate(rotation, expand=True)
    page.save(stream, image_format, **options)
    return stream.getvalue()


def make_samples(contents):
    records = [Record(str(name), {"image": File(content)}) for name, content in contents.items()]
    samples, _ = identify_samples(Dataset(records, {"image": "image"}))
    return samples


def compute_groups(contents):
    samples, groups = make_samples(contents), defaultdict(list)
    assign_groups(samples)
    for sample in samples:
        groups[sample.group].append(sample.record.id)
    return sorted(map(sorted, groups.values()))


def make_form(seed):
    """Render a form from a fixed template, with three numbers that depend on `seed`."""
    page, font = Image.new("L", (600, 700), 255), ImageFont.load_default(14)
    draw, rng = ImageDraw.Draw(page), random.Random(seed)
    for row in range(10):
        draw.rectangle((40, 40 + row * 60, 560, 90 + row * 60), outline=0, width=2)
        draw.text((50, 45 + row * 60), f"Field {row} of the application form", font=font, fill=0)
        if row < 3:
            draw.text((300, 65 + row * 60), str(rng.randrange(10**7, 10**8)), font=font, fill=0)
    return page


@pytest.mark.parametrize(
    "encoding",
    [
        {"image_format": "JPEG", "scale": 0.5, "quality": 50},
        {"image_format": "WEBP", "scale": 0.8, "rotation": 90},
        {"image_format": "TIFF", "rotation": 180},
        {"image_format": "PDF", "rotation": 270},
    ],
    ids=lambda encoding: encoding["image_format"],
)
def test_reencoded_copy_is_grouped_only_with_original(encoding):
    pages = [make_page("letter", seed)[0] for seed in range(8)]
    contents = {f"{index}": encode_page(page) for index, page in enumerate(pages)}
    contents |= {f"{index} copy": encode_page(page, **encoding) for index, page in enumerate(pages)}
    assert compute_groups(contents) == [[f"{index}", f"{index} copy"] for index in range(8)]


def test_forms_with_shared_template_are_grouped_only_with_own_copies():
    contents = {f"{index:02}": encode_page(make_form(index)) for index in range(10)}
    contents |= {
        f"{index:02} copy": encode_page(make_form(index), "JPEG", 0.5, quality=50) for index in range(10)
    }
    assert compute_groups(contents) == [[f"{index:02}", f"{index:02} copy"] for index in range(10)]


def simulate_scan(page, seed):
    """Rotate, shift, rescale and binarise `page`, and add one speck."""
    rng = random.Random(seed)
    shift = rng.uniform(-20, 20), rng.uniform(-20, 20)
    page = page.resize((900, 1050)).rotate(rng.uniform(-2, 2), 2, translate=shift, fillcolor=255)
    page.paste(0, (left := rng.randrange(100, 800), 500, left + 2, 502))
    return page.point(lambda level: 255 * (level > 170))


@pytest.mark.parametrize("transform", [simulate_scan, lambda page, seed: page.crop((25, 0, 600, 680))])
def test_rescan_or_crop_is_grouped_with_original(transform):
    contents = {"form": encode_page(make_form(0)), "letter": encode_page(make_page("letter", 0)[0])}
    contents["form again"] = encode_page(transform(make_form(0), 0), rotation=90)
    assert compute_groups(contents) == [["form", "form again"], ["letter"]]


def test_scanned_forms_with_shared_template_are_distinct():
    assert (
        len(
            compute_groups({index: encode_page(simulate_scan(make_form(index), index)) for index in range(3)})
        )
        == 3
    )


def test_digital_pages_differing_by_one_digit_are_distinct():
    pages = [make_form(0), make_form(0)]
    for digit, page in zip("17", pages, strict=True):
        ImageDraw.Draw(page).text((300, 300), digit, font=ImageFont.load_default(14))
    assert len(compute_groups(dict(enumerate(map(encode_page, pages))))) == 2


def test_nearly_blank_pages_are_not_duplicates():
    pages = [Image.new("L", (400, 500), 255 - index) for index in range(4)]
    for page in pages:
        page.putpixel((200, 200), 0)
    assert len(compute_groups(dict(enumerate(map(encode_page, pages))))) == 4


def test_documents_sharing_only_first_page_are_distinct():
    cover, first, second = (make_page("report", seed)[0] for seed in range(3))
    contents = {
        "one": encode_page(cover, "TIFF", save_all=True, append_images=[first]),
        "one as a PDF": encode_page(cover, "PDF", save_all=True, append_images=[first]),
        "other": encode_page(cover, "TIFF", save_all=True, append_images=[second]),
    }
    assert compute_groups(contents) == [["one", "one as a PDF"], ["other"]]


def test_second_run_uses_cache_without_decoding(monkeypatch):
    contents = {
        "page": encode_page(make_form(0)),
        "copy": encode_page(make_form(0), "JPEG"),
        "other": encode_page(make_form(1)),
    }
    before = compute_groups(contents)
    monkeypatch.setattr(documents, "Document", None)
    assert compute_groups(contents) == before == [["copy", "page"], ["other"]]


def test_new_forms_with_trained_template_are_unseen():
    trained_samples = make_samples({index: encode_page(make_form(index)) for index in range(4)})
    assign_groups(trained_samples)
    split = [{"split": "train", "marks": serialize_hashes(sample)} for sample in trained_samples]
    unseen, _ = filter_unseen(
        split, make_samples({index: encode_page(make_form(index)) for index in range(4, 8)})
    )
    assert len(unseen) == 4


def write_jpeg_copies(source, target):
    for path in list(source.glob("*/*.png")):
        copy = target / path.parent.name / f"{path.stem}-small.jpg"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(encode_page(Image.open(path), "JPEG", 0.6, quality=60))
        copy.with_suffix(".txt").write_text(f"{path.with_suffix('.txt').read_text()} again")
    return target


def test_near_duplicates_share_split_and_are_reported_by_check(tmp_path):
    scans = write_jpeg_copies(make_scans(tmp_path / "scans", 6), tmp_path / "scans")
    run = fusekit.train(frozen_config(), data=scans, out=tmp_path / "run").run
    splits = {row["id"]: row["split"] for row in run.split}
    assert all(
        splits[f"{label}/{n}.png"] == splits[f"{label}/{n}-small.jpg"] for label in WORDS for n in range(6)
    )
    assert any(
        "Near duplicates" in note and ": 18 (" in note
        for note in fusekit.check(frozen_config(), data=scans).notes
    )


def test_near_duplicate_of_test_page_is_excluded_from_training(tmp_path):
    make_scans(tmp_path / "train", 4)
    write_jpeg_copies(make_scans(tmp_path / "test", 1, first=4), tmp_path / "train")
    counts = fusekit.check(frozen_config(), data=tmp_path).counts
    assert [split_counts.total() for split_counts in counts.values()] == [5, 5, 5]


def test_evaluate_excludes_near_duplicates_of_training_data(tmp_path, scans, trained):
    classifier = fusekit.load(trained)
    test_count = sum(row["split"] == "test" for row in classifier.run.split)
    scores = classifier.evaluate(write_jpeg_copies(scans, tmp_path / "small"))
    assert (scores["count"], scores["left_out"]["learned"]) == (test_count, 60 - test_count)
