"""A third-party plugin with two file formats, written against the public API only."""

import io

from PIL import Image, ImageDraw, ImageFont

from fusekit import Decoder, Entry, PageReader, Word, hookimpl

PAGE_SIZE = (420, 480)
SIGNATURE = b"BOXED\0"


class MemoReader(PageReader):
    def __init__(self, text):
        self.pages = text.split("\f")
        self.page_count = len(self.pages)

    def render_page(self, index, limit):
        page, font = Image.new("RGB", PAGE_SIZE, "white"), ImageFont.load_default(16)
        for word in self.read_words(index):
            position = word.box[0] * page.width, word.box[1] * page.height
            ImageDraw.Draw(page).text(position, word.text, "black", font)
        return page

    def read_words(self, index):
        return [
            Word(
                text, ((1 + 4 * column) / 20, (2 + row) / 20, (5 + 4 * column) / 20, (3 + row) / 20), line=row
            )
            for row, line in enumerate(self.pages[index].splitlines())
            for column, text in enumerate(line.split())
        ]


class MemoDecoder(Decoder):
    """UTF-8 text with form feeds between pages. It has a suffix and a text layer, but no signature."""

    suffixes = (".memo",)
    multipage = True

    def open(self, stream):
        return MemoReader(stream.read().decode())


class BoxedReader(PageReader):
    def __init__(self, content):
        self.image = Image.open(io.BytesIO(content))

    def render_page(self, index, limit):
        return self.image


class BoxedDecoder(Decoder):
    """An image file after a signature. It has no text layer."""

    suffixes = (".boxed",)
    signatures = (SIGNATURE,)

    def open(self, stream):
        return BoxedReader(stream.read().removeprefix(SIGNATURE))


@hookimpl
def fusekit_components():
    return [Entry("decoders", "memo", MemoDecoder), Entry("decoders", "boxed", BoxedDecoder)]
