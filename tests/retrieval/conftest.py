import pytest

from amgn import Collection


@pytest.fixture
def load(tmp_path):
    def load(content, name="notes.md"):
        """Each passage's title, line and sentences."""
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        paragraphs = (passage.paragraph() for passage in Collection.read(tmp_path / name))
        return [(p.display_title, p.line, *p.sentences) for p in paragraphs]

    return load


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return folder
