"""The text files that users type or save, whatever their editor made of them."""

import json
from pathlib import Path
from typing import Any

import chardet

from bids_odfglow.errors import InputError

MAX_TEXT_BYTES = 64 * 2**20
_NOT_TEXT = "is not a text file; save it as plain text in UTF-8"
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "mac-roman", "koi8-r"),
    *(f"cp{page}" for page in (932, 949, *range(1250, 1258))),
    *("gb18030", "big5"),
)
"""Those in which editors and spreadsheets save. Rarer ones would win on short texts by chance."""


def existing(path: Path) -> Path:
    """`path`, if there is a file behind it."""
    if path.is_file():
        return path
    if path.is_symlink():
        raise InputError(path, "is a link to missing content; fetch it with `datalad get`")
    raise InputError(path, "is a folder, not a file" if path.is_dir() else "does not exist")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a file of at most `limit` bytes."""
    try:
        if existing(path).stat().st_size > limit:
            raise InputError(path, f"is larger than the limit of {limit // 2**20} MiB")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})") from error
    encoding = chardet.detect(
        content, max_bytes=limit, include_encodings=_ENCODINGS, no_match_encoding=None
    )["encoding"]
    if encoding is None:
        raise InputError(path, _NOT_TEXT)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(path, _NOT_TEXT) from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise InputError(path, "must hold a JSON object, between { and }")
    return content
