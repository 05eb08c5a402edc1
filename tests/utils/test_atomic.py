import errno

import pytest

from amgn.utils.atomic import atomic_path, write_text


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o755])
def test_a_replaced_file_keeps_its_mode_and_is_never_more_open_on_the_way(tmp_path, mode):
    path = tmp_path / "out"
    path.touch()
    path.chmod(mode)
    with atomic_path(path) as partial:
        assert not partial.stat().st_mode & 0o077 & ~mode
        partial.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_two_writers_each_write_a_whole_file_under_the_longest_name(tmp_path):
    path = tmp_path / ("n" * 255)
    with atomic_path(path) as partial:
        partial.write_text("outer")
        write_text(path, "inner")
        assert path.read_text() == "inner"
    assert path.read_text() == "outer" and list(tmp_path.iterdir()) == [path]


def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(OSError, match=f"cannot write {path}: No space"), atomic_path(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
