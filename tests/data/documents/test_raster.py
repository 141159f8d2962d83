import io

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageChops, ImageOps, PngImagePlugin, TiffImagePlugin

from fusekit import File
from fusekit.data.documents import Document, pixels, tiff
from tests.data.documents.factories import (
    compute_mean_difference,
    decode_view,
    encode_image,
    make_printed_page,
)

pillow_heif.register_heif_opener()
PAGE = make_printed_page().crop((70, 100, 470, 340))


def make_high_depth_image(ink, paper, dtype=np.uint16):
    return Image.fromarray((ink + np.asarray(PAGE) / 255 * (paper - ink)).astype(dtype))


def make_transparent_image(ink):
    image = Image.new("RGBA", PAGE.size, ink)
    image.putalpha(ImageChops.invert(PAGE))
    return image


@pytest.mark.parametrize(
    ("image", "format"),
    [
        *(
            (PAGE, format)
            for format in ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000", "HEIF", "PDF")
        ),
        (PAGE.convert("P"), "PNG"),
        (PAGE.convert("CMYK"), "JPEG"),
        (PAGE.convert("CMYK"), "TIFF"),
        (PAGE.convert("RGB").convert("LAB"), "TIFF"),
        (make_high_depth_image(0, 65535), "PNG"),
        (make_high_depth_image(0, 4095), "TIFF"),
        (make_high_depth_image(0, 1, np.float32), "TIFF"),
        (make_transparent_image("black"), "PNG"),
        (make_transparent_image("black").convert("LA"), "PNG"),
        (make_transparent_image("white"), "PNG"),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_all_formats_and_modes_decode_to_same_page(image, format):
    view = decode_view(encode_image(image, format))
    assert view.image.mode in ("L", "RGB")
    assert compute_mean_difference(view.image, PAGE) < 3
    assert (view.rotation, view.is_blank) == (0, False)


def test_16_bit_white_is_zero_tiff_is_inverted():
    content = encode_image(
        make_high_depth_image(65535, 0), "TIFF", tiffinfo={ExifTags.Base.PhotometricInterpretation: 0}
    )
    assert compute_mean_difference(decode_view(content).image, PAGE) < 1


def test_rgb_mode_is_kept_only_for_colour_pages():
    page = PAGE.convert("RGB")
    assert decode_view(encode_image(page, "PNG")).image.mode == "L"
    page.putpixel((3, 3), (255, 0, 0))
    assert decode_view(encode_image(page, "PNG")).image.getpixel((3, 3)) == (255, 0, 0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
def test_exif_rotation_is_applied_once(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Document(File(encode_image(PAGE.rotate(90, expand=True), format, exif=exif.tobytes()))) as document:
        assert document.render_view(0).rotation == 0
        assert compute_mean_difference(document.render_view(0).image, PAGE) < 3
        assert compute_mean_difference(document.render_for_ocr(0, 0), PAGE) < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_image(PAGE, "PNG", exif=exif)
    with Document(File(content)) as document:
        assert (
            compute_mean_difference(
                document.render_for_ocr(0, 0), ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
            )
            == 0
        )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_corrupt_exif_is_ignored(format):
    assert (
        compute_mean_difference(
            decode_view(encode_image(PAGE, format, exif=b"Exif\0\0nonsense and more")).image, PAGE
        )
        < 3
    )


def test_fax_is_resampled_to_square_pixels():
    fax = encode_image(
        make_printed_page().resize((1728, 1078)).convert("1"), "TIFF", compression="group3", dpi=(204, 98)
    )
    with Document(File(fax)) as document:
        assert document.render_view(0).image.size == (847, 1100)
        assert document.render_for_ocr(0, 0).size == (1728, 2244)
        assert document.render_for_ocr(0, 0).info["dpi"] == pytest.approx((204, 204))


@pytest.mark.parametrize("dpi", [(1, 1), (0, 0), (72, 72), (300, 1), (60000, 60000)])
def test_implausible_dpi_is_ignored(dpi):
    with Document(File(encode_image(PAGE, "TIFF", dpi=dpi))) as document:
        page = document.render_for_ocr(0, 0)
    assert (page.size, page.info) == (PAGE.size, {})


def test_tiff_pages_support_random_access_and_remain_valid_after_close():
    pages = [
        PAGE,
        ImageOps.colorize(PAGE, "navy", "ivory"),
        PAGE.crop((0, 0, 300, 200)),
        PAGE.point(lambda level: level | 64),
    ]
    content = encode_image(PAGE, "TIFF", save_all=True, append_images=pages[1:], compression="tiff_lzw")
    with Document(File(content)) as document:
        assert document.page_count == 4
        images = [(index, document.render_view(index).image) for index in (2, 0, 3, 1, 0)]
    assert all(compute_mean_difference(image, pages[index]) == 0 for index, image in images)


def test_tiff_thumbnail_is_skipped():
    thumbnail = PAGE.reduce(4)
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    with Document(
        File(encode_image(PAGE, "TIFF", save_all=True, append_images=[thumbnail, PAGE.copy()]))
    ) as document:
        assert [document.render_view(index).image.size for index in range(document.page_count)] == [
            PAGE.size
        ] * 2


@pytest.mark.parametrize("format", ["GIF", "MPO", "PNG"])
def test_animation_and_mpo_frames_are_skipped(format):
    content = encode_image(PAGE, format, save_all=True, append_images=[ImageChops.invert(PAGE)])
    with Document(File(content)) as document:
        assert document.page_count == 1
        assert compute_mean_difference(document.render_view(0).image, PAGE) < 3


def test_large_photo_is_scaled_to_view_and_ocr_limits():
    with Document(
        File(encode_image(make_printed_page().resize((3000, 4000), Image.Resampling.NEAREST), "JPEG"))
    ) as document:
        assert document.render_view(0).image.size == (750, 1000)
        assert document.render_for_ocr(0, 90).size == (3464, 2598)


def make_numbered_tiff(count, **options):
    pages = [Image.new("L", (8, 8), index) for index in range(count)]
    return encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:], **options)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
@pytest.mark.parametrize("on_disk", [False, True])
def test_tiff_seek_does_not_parse_preceding_pages(options, on_disk, tmp_path, monkeypatch):
    source = make_numbered_tiff(60, **options)
    if on_disk:
        (tmp_path / "long.tif").write_bytes(source)
        source = tmp_path / "long.tif"
    parsed, load = set(), TiffImagePlugin.ImageFileDirectory_v2.load

    def load_and_record(directory, stream):
        parsed.add(stream.tell())
        load(directory, stream)

    monkeypatch.setattr(TiffImagePlugin.ImageFileDirectory_v2, "load", load_and_record)
    assert decode_view(source, 57).image.getpixel((0, 0)) == 57
    assert len(parsed) == 2
    monkeypatch.delattr(tiff, "_parse_directories")
    assert decode_view(source, 58).image.getpixel((0, 0)) == 58


def test_tiff_header_cache_is_invalidated_by_appended_pages(tmp_path):
    for count in (40, 41):
        (tmp_path / "long.tif").write_bytes(make_numbered_tiff(count))
        with Document(File(tmp_path / "long.tif")) as document:
            assert document.page_count == count


@pytest.mark.parametrize(
    ("image", "format"),
    [
        (make_high_depth_image(0, 65535), "PNG"),
        (make_high_depth_image(0, 4095), "TIFF"),
        (make_high_depth_image(0, 1, np.float32), "TIFF"),
        (make_transparent_image("black"), "PNG"),
        (make_transparent_image("white"), "PNG"),
        (make_transparent_image("black").convert("LA"), "PNG"),
        (PAGE.convert("P"), "PNG"),
        (PAGE.convert("CMYK"), "TIFF"),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_oversized_image_is_reduced_before_conversion(image, format, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_UNREDUCED_PIXELS", 10_000)
    tall = image.resize((PAGE.width * 3, PAGE.height * 6), Image.Resampling.NEAREST)
    with Document(File(encode_image(tall, format, dpi=(600, 600)))) as document:
        page = document.render_for_ocr(0, 0)
    assert compute_mean_difference(page, PAGE.resize(tall.size, Image.Resampling.NEAREST).reduce(2)) < 1
    assert page.info["dpi"] == pytest.approx((300, 300), abs=0.1)


def test_png_with_large_compressed_metadata_is_read():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "<edit/>" * 500_000, zip=True)
    assert compute_mean_difference(decode_view(encode_image(PAGE, "PNG", pnginfo=history)).image, PAGE) == 0
