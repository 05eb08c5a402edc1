"""The encoding of a user's text file."""

import chardet

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# Windows' code pages, one for each script. Among several for one script, short English text gets the wrong
# one: "£40" becomes "Ł40", and "Musée" becomes "MusÈe".
_WINDOWS = ["cp1252", "cp1251", "cp1253", "cp932", "gb18030", "cp949"]
# A form feed or a closing Ctrl-Z would make a short text count as binary. NUL still does.
_NO_CONTROLS = bytes(32 if 0 < byte < 32 else byte for byte in range(256))


def encoding_of(data: bytes) -> str | None:
    """The name of the codec that reads all of `data`, or None if it is not text."""
    data = data.translate(_NO_CONTROLS)
    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _WINDOWS)["encoding"]
