"""Reads a local file as bytes or text, handling gzip, encodings and the size limit."""

import gzip
import math
import os
import re
import zipfile
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from charset_normalizer import from_bytes

from bkm_jax.io.errors import DataFileError, library_errors, warn

# Bytes. The default limit on a file's unpacked size, so that a small file cannot exhaust memory.
MAX_BYTES = 8 * 2**30
# Bytes unpacked from gzip between checks of that limit.
_CHUNK_BYTES = 2**24
# Bytes. A gzip file that unpacks to more is read twice: once to measure it and once to keep it.
# That trades time for not filling memory with a file that is then refused.
_MAX_SINGLE_PASS_BYTES = 2**28
# Bytes at the start of a file that are searched for NULs, enough to tell binary data from text.
_NUL_SAMPLE_BYTES = 4096
# Bytes per NUL. Fixed-width exports leave the odd NUL, but only a binary file has them this often.
_MIN_BYTES_PER_NUL = 5
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


@dataclass(frozen=True)
class Source:
    """A file's bytes, unpacked from any gzip wrapper, with the user's encoding and size limit."""

    path: Path
    data: bytes
    encoding: str | None
    max_bytes: int

    def check_size(self, size: int, line: int | None = None) -> None:
        """Refuse to unpack the file to `size` bytes if that is beyond the limit."""
        check_size(self.path, size, self.max_bytes, line)

    def archive_members(self) -> list[str]:
        """List a zip archive, having checked the size that it unpacks to."""
        with library_errors(self.path, "xlsx or npz"), zipfile.ZipFile(BytesIO(self.data)) as file:
            # zipfile never yields more of a member than the size declared here.
            self.check_size(sum(member.file_size for member in file.infolist()))
            return file.namelist()

    def utf8(self) -> bytes:
        """Return the file's text as UTF-8, with every kind of line end as a line feed."""
        data = self.data
        if self.encoding is not None or not data.isascii():
            data = self._decode().removeprefix("\ufeff").encode(errors="replace")
        sample = data[:_NUL_SAMPLE_BYTES]
        if sample.count(b"\0") * _MIN_BYTES_PER_NUL > len(sample):
            raise DataFileError(
                self.path,
                "this is not text. Save it as CSV, or set `encoding` if it is UTF-16 text.",
            )
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return data

    def _decode(self) -> str:
        if self.encoding is not None:
            try:
                return self.data.decode(self.encoding)
            except (LookupError, UnicodeError) as error:
                problem = f"this is not {self.encoding} text ({error}). Set another `encoding`."
                raise DataFileError(self.path, problem) from None
        # A table of numbers has too few words to tell more code pages apart, or to pass as prose.
        decoded = from_bytes(self.data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
        if decoded is None:
            raise DataFileError(self.path, "this is not utf-8 text. Set `encoding`.")
        if decoded.encoding == "cp1252":
            warn(self.path, "not UTF-8, so read as Windows-1252. Set `encoding` for another.")
        return str(decoded)


def readable(name: str | os.PathLike[str]) -> str:
    r"""Return a file's name as valid text, with `\xe9` and the like for undecodable bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def local_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`, and refuse a URL."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", os.fspath(path)):
        raise DataFileError(path, "only local files are read. Download it and give its path.")
    return Path(os.path.expanduser(path))


def open_source(
    path: str | os.PathLike[str], encoding: str | None = None, max_bytes: int = MAX_BYTES
) -> Source:
    """Read a local file whole, unpacking gzip whatever the file is called."""
    file = local_path(path)
    try:
        check_size(file, file.stat().st_size, max_bytes)
        data = file.read_bytes()
    except FileNotFoundError:
        raise DataFileError(file, "there is no such file. Check the path.") from None
    except IsADirectoryError:
        raise DataFileError(file, "this is a folder. Give the path of a file.") from None
    except OSError as error:
        raise DataFileError(file, f"cannot open it ({error.strerror}). Check the path.") from None
    if data.startswith(b"\x1f\x8b"):
        data = _gunzip(file, data, max_bytes)
    if not data or data.isspace():
        raise DataFileError(file, "the file is empty. Export it again.")
    return Source(file, data, encoding, max_bytes)


def _gunzip(path: Path, packed: bytes, max_bytes: int) -> bytes:
    with library_errors(path, "gzip"), gzip.GzipFile(fileobj=BytesIO(packed)) as file:
        chunks, size = [], 0
        while chunk := file.read(_CHUNK_BYTES):
            size += len(chunk)
            check_size(path, size, max_bytes)
            # gzip records no trustworthy size, so a large file is measured before it is kept.
            if size <= _MAX_SINGLE_PASS_BYTES:
                chunks.append(chunk)
        if size <= _MAX_SINGLE_PASS_BYTES:
            return b"".join(chunks)
        file.seek(0)
        return file.read(size)


def check_size(path: Path, size: int, max_bytes: int, line: int | None = None) -> None:
    """Refuse a file that takes `size` bytes once unpacked, if that is beyond the limit."""
    if size > max_bytes:
        raise DataFileError(
            path,
            f"unpacked, this takes at least {size:,} bytes, and the limit is {max_bytes:,}. "
            "Split the file, or raise `max_bytes` if the machine has the memory.",
            line,
        )
