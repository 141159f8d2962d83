"""Registers the EasyOCR engine with fusekit."""

from fusekit import Entry, hookimpl


@hookimpl
def fusekit_components() -> list[Entry]:
    return [Entry("ocr", "easyocr", "fusekit_easyocr.engine:EasyOcr", requires=("easyocr",))]
