"""Page images and thumbnails for the upload page and the review page."""

import io

from PIL import Image

from fusekit.apps.serve.schema import Preview
from fusekit.core.errors import InputError
from fusekit.core.records import File, Record
from fusekit.data.documents import Document
from fusekit.evaluation.reports.rendering import encode_data_uri
from fusekit.inference.classifier import Classifier
from fusekit.inference.prediction import Prediction

THUMBNAIL_SIZE = (290, 400)
TILE_SIZE = (400, 520)


def add_preview(classifier: Classifier, record: Record, prediction: Prediction) -> None:
    """Set the key `preview` on `prediction`, unless it has an error."""
    if prediction.error:
        return
    task = classifier.task
    prediction["preview"] = Preview(
        summary=task.describe(prediction | {"label": prediction.guess} if task.single_label else prediction),
        threshold=classifier.threshold if task.single_label else None,
        thumbnail=_create_thumbnail(record),
    ).model_dump()


def _create_thumbnail(record: Record) -> str | None:
    file = record.inputs.get("image")
    if not isinstance(file, File):
        return None
    try:
        image, _ = render_page(file, 0)
    except InputError:
        return None  # A text-only model can predict from the sidecar of an undecodable image.
    image.thumbnail(THUMBNAIL_SIZE)
    return encode_data_uri(image)


def render_page(file: File, index: int) -> tuple[Image.Image, int]:
    """Return the upright image of the page at the 0-based `index`, and the page count of `file`."""
    with Document(file) as document:
        if index >= document.page_count:
            raise InputError(f"there is no page {index + 1} in a document of {document.page_count}")
        return document.render_view(index).image, document.page_count


def create_tile(image: Image.Image) -> Image.Image:
    """Downscale `image` to `TILE_SIZE`. A long page, such as a receipt, is cropped to stay legible."""
    width, height = TILE_SIZE
    tile = image.crop((0, 0, image.width, min(image.height, round(1.15 * image.width * height / width))))
    tile.thumbnail(TILE_SIZE)
    return tile


def encode_jpeg(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "jpeg", quality=85)
    return stream.getvalue()
