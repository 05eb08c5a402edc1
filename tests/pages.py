"""Reading back the explanation page."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """Every element, as (tag, attributes, its text in pieces)."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes), []))
        if tag not in ("meta", "td", "br"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        for _, _, text in self._open:
            text.append(data)

    def texts(self, tag, kind=None):
        return ["".join(text) for t, a, text in self.elements if t == tag and kind in (None, a.get("class"))]
