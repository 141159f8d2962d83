"""Parse a generated HTML report into an element tree."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

HTML_INJECTION = '<script>alert(1)</script>"><img src=x onerror=alert(1)>{{7*7}}'


class ElementTreeParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in ("meta", "img", "br"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


def parse_report(path):
    """Return the `body` of the HTML at `path`, asserting that it has no scripts or external resources."""
    parser = ElementTreeParser()
    parser.feed(path.read_text(encoding="utf-8"))
    root = parser.tree.close()
    for element in root.iter():
        assert element.tag not in ("script", "link", "iframe")
        assert not any(key.startswith("on") for key in element.attrib)
        assert element.get("href", "trials/").startswith("trials/")
        assert element.get("src", "data:").startswith("data:")
    return root.find("body")


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def find_by_id(root, element_id):
    return root.find(f".//*[@id='{element_id}']")


def get_table_rows(root, element_id):
    return [[get_text(cell) for cell in row] for row in find_by_id(root, element_id).find(".//tbody")]
