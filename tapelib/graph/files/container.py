"""Graph files: a header, a description in JSON, raw arrays and a checksum.

docs/graph_files.md has the format. Loading builds nodes from tables and runs none of them.
"""

import contextlib
import hashlib
import json
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.graph.files import limits
from tapelib.graph.files.limits import require, within
from tapelib.graph.files.reader import Reader, parsed
from tapelib.graph.files.writer import Writer, little_endian
from tapelib.graph.ir.body import Body
from tapelib.graph.ir.interface import Interface

# A transfer that drops the high bit or changes line endings spoils it at once.
_MAGIC = b"\x89TLG\r\n\x1a\n"
_VERSION = 1
# The magic number, the version, and the lengths of the description and of the data.
_HEADER = struct.Struct("<8sIQQ")
_CHECKSUM_BYTES = 32


def save(body: Body, interface: Interface, path: str | os.PathLike[str]) -> None:
    name = _name_of(path)
    with _refusing("This graph cannot be saved"):
        text, elements = _described(body, interface)

    def pieces() -> Iterator[Any]:
        yield _HEADER.pack(_MAGIC, _VERSION, len(text), sum(x.nbytes for x in elements)) + text
        yield from map(_as_bytes, elements)

    try:
        _replace(os.path.realpath(name), pieces())
    except OSError as error:
        # The caller has never heard of the temporary file.
        raise OSError(error.errno, error.strerror, name) from None


def load(path: str | os.PathLike[str]) -> tuple[Body, Interface]:
    name = _name_of(path)
    with open(name, "rb") as file, _refusing(f"Cannot load {name!r}"):
        return unpacked(*_contents(file))


def packed(body: Body, interface: Interface) -> tuple[bytes, bytes]:
    """The description and the data that a file would hold, for a pickle."""
    with _refusing("This graph cannot be pickled, though its tl.function can"):
        text, elements = _described(body, interface)
    return text, b"".join(map(_as_bytes, elements))


def unpacked(text: bytes, data: bytes | memoryview) -> tuple[Body, Interface]:
    reader = Reader(parsed(text))
    return reader.graph(reader.arrays(memoryview(data)))


def _described(body: Body, interface: Interface) -> tuple[bytes, list[Any]]:
    """The description of a graph, and the arrays whose elements go with that."""
    writer = Writer()
    text = json.dumps(writer.description(body, interface), separators=(",", ":")).encode()
    _checked_size(len(text), sum(array.nbytes for array in writer.elements))
    # Whatever could not be loaded is refused now, while the graph is still there.
    Reader(parsed(text)).graph(writer.arrays)
    return text, writer.elements


def _as_bytes(array: Any) -> memoryview:
    return little_endian(array).reshape(-1).view("u1").data


def _name_of(path: Any) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise InvalidTypeError(f"Expected the path of a file, not a {type(path).__name__}.")
    return os.fsdecode(path)


@contextlib.contextmanager
def _refusing(preface: str) -> Iterator[None]:
    """NumPy, `json` and the rules of the ops each have their own errors for nonsense."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        reason = "there is not enough memory" if isinstance(error, MemoryError) else str(error)
        raise InvalidValueError(f"{preface}: {reason[:1000].rstrip('.')}.") from error


def _checked_size(text_bytes: int, data_bytes: int) -> int:
    size = _HEADER.size + text_bytes + data_bytes + _CHECKSUM_BYTES
    within(size, limits.FILE_BYTES, "bytes in a file")
    within(text_bytes, limits.DESCRIPTION_BYTES, "bytes of description")
    return size


def _contents(file: BinaryIO) -> tuple[bytes, memoryview]:
    header = file.read(_HEADER.size)
    require(header and _MAGIC.startswith(header[: len(_MAGIC)]), "it is not a tapelib graph file")
    require(len(header) == _HEADER.size, "it is truncated")
    _, version, text_bytes, data_bytes = _HEADER.unpack(header)
    require(
        version <= _VERSION,
        f"it has version {version} of the format, which is newer than the version {_VERSION} that "
        "this tapelib reads. Upgrade tapelib",
    )
    require(version, "it is damaged: there is no version 0")
    size, actual = _checked_size(text_bytes, data_bytes), os.fstat(file.fileno()).st_size
    state = "truncated" if actual < size else "damaged"
    require(actual == size, f"it is {state}: it has {actual:,} bytes, and should have {size:,}")
    text, data = file.read(text_bytes), file.read(data_bytes)
    checksum = hashlib.sha256(header + text)
    checksum.update(data)
    require(file.read(_CHECKSUM_BYTES) == checksum.digest(), "it is damaged: its checksum is wrong")
    return text, memoryview(data)


def _replace(target: str, pieces: Iterable[Any]) -> None:
    """Whatever happens, the target is either as it was or complete."""
    mode = os.stat(target).st_mode if os.path.exists(target) else None
    if mode is not None and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise InvalidValueError(f"A graph is saved as an ordinary file, and {target!r} is none.")
    # Not by `tempfile`, whose files only their owner can read.
    temporary = os.path.join(os.path.dirname(target), f".tapelib-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                os.chmod(temporary, mode & 0o777)
            checksum = hashlib.sha256()
            for piece in pieces:
                checksum.update(piece)
                file.write(piece)
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise
