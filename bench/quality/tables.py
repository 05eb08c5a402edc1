"""Asks for every cell of twenty small tables, each saved as Markdown, HTML, CSV and Word.

python -m bench.quality.tables [MODEL]

A language model wrote the tables and their questions.
"""

import csv
import sys
import tempfile
import tomllib
import zipfile
from collections import Counter
from functools import cache
from html import escape
from pathlib import Path

from amgn import Collection, Pipeline
from amgn.data.example import Example, Labels, Paragraph
from amgn.features.labels import is_right

Rows = list[list[str]]

_XML = "http://schemas.openxmlformats.org"


def save_word(path: Path, body: str, styles: str = "") -> None:
    """A Word file with this WordprocessingML as its body and as its styles."""
    namespace = f'xmlns:w="{_XML}/wordprocessingml/2006/main"'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("[Content_Types].xml", f'<Types xmlns="{_XML}/package/2006/content-types"/>')
        archive.writestr("word/document.xml", f"<w:document {namespace}><w:body>{body}</w:body></w:document>")
        archive.writestr("word/styles.xml", f"<w:styles {namespace}>{styles}</w:styles>")


def _save(folder: Path, title: str, rows: Rows) -> list[Path]:
    """Only the Markdown marks its header, and only the CSV has its title as its file's name."""
    paths = [folder / f"{title}{suffix}" for suffix in (".md", ".html", ".csv", ".docx")]
    lines = ["|".join(["", *row, ""]) for row in (rows[0], ["-"] * len(rows[0]), *rows[1:])]
    paths[0].write_text("\n".join([f"# {title}\n", *lines]), "utf-8")
    cells = ("".join(f"<td>{escape(cell)}" for cell in row) for row in rows)
    paths[1].write_text(f"<h1>{title}</h1><table><tr>{'<tr>'.join(cells)}</table>", "utf-8")
    with paths[2].open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    paragraph = '<w:p><w:pPr><w:pStyle w:val="{}"/></w:pPr><w:r><w:t>{}</w:t></w:r></w:p>'.format
    cells = ("".join(f"<w:tc>{paragraph('Normal', escape(cell))}</w:tc>" for cell in row) for row in rows)
    save_word(
        paths[3], f"{paragraph('Heading1', title)}<w:tbl><w:tr>{'</w:tr><w:tr>'.join(cells)}</w:tr></w:tbl>"
    )
    return paths


def main(model: str | None = None) -> None:
    pipeline, asked, right = Pipeline.from_pretrained(model), Counter[str](), Counter[str]()

    @cache  # The formats often give the same passages.
    def answer(question: str, passages: tuple[tuple[str, tuple[str, ...]], ...]) -> str:
        paragraphs = tuple(Paragraph(*passage, file="table") for passage in passages)
        return next(
            pipeline.predict([Example("0", question, paragraphs, retrieved=True)], chains=False)
        ).answer

    for title, table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items():
        rows = [row.split("|") for row in table["rows"]]
        with tempfile.TemporaryDirectory() as folder:
            read = {
                path.suffix: Collection.read(path).everything() for path in _save(Path(folder), title, rows)
            }
        for suffix, paragraphs in read.items():
            for key, *cells in rows[1:]:
                for question, cell in zip(table["questions"], cells, strict=True):
                    said = answer(question.format(key), tuple((p.title, p.sentences) for p in paragraphs))
                    asked[suffix] += 1
                    right[suffix] += (is_fine := is_right(Labels(cell, ()), said))
                    if not is_fine:
                        print(f"{suffix}: {question.format(key)} {said!r} is not {cell!r}", file=sys.stderr)
    for suffix, count in asked.items():
        print(f"{suffix}: {right[suffix]} of {count} cells, {right[suffix] / count:.1%}, with abstention on")


if __name__ == "__main__":
    main(*sys.argv[1:])
