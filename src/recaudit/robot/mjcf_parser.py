"""Parse MJCF as leniently as MuJoCo's TinyXML2 does, within limits of size and nesting.

TinyXML2 reads bytes in any ASCII-compatible encoding, expands no declared entity, and accepts `&`
and `<` in attributes, `--` in comments and text outside the root. A conforming parser does not.
"""

import re
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from pathlib import Path

from recaudit.errors import RecauditError
from recaudit.store.files import read_bytes

MAX_DEPTH = 500
"""Of nested elements. TinyXML2 has the same limit."""
MAX_INCLUDES = 1000
MAX_BYTES = 32 * 2**20
"""Of a file and its includes together, without meshes and textures."""
MAX_ELEMENTS = 1_000_000
"""With every copy that <replicate> makes."""

_NAME = r"[A-Za-z_:][\w:.-]*+"
_ATTRIBUTE = re.compile(rf"""\s*+({_NAME})\s*+=\s*+("[^"]*+"|'[^']*+')""", re.ASCII)
_TOKEN = re.compile(
    r"(?P<text>[^<]++)|<!\[CDATA\[(?P<cdata>.*?)\]\]>|<!--.*?-->|<\?.*?\?>"
    r"|<!(?!--|\[CDATA\[)(?P<declaration>[^>]*+)>"
    rf"|<\s*+(?P<end>/)?(?P<tag>{_NAME})(?P<attributes>(?:{_ATTRIBUTE.pattern})*+)\s*+(?P<empty>/)?>",
    re.ASCII | re.DOTALL,
)
_REFERENCE = re.compile(rf"&(?:#(\d{{1,8}})|#x([0-9A-Fa-f]{{1,8}})|({_NAME}));", re.ASCII)
_PREDEFINED_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}
_INVALID_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class MjcfParser:
    """Reads one MJCF file into a tree in which each <include> is replaced by its content.

    Bytes that are not UTF-8 stay in the tree as surrogate escapes, so that file names resolve.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._include_count = self._byte_count = 0
        self.directories: dict[ET.Element, Path] = {}
        """The directory of the file that each element came from."""

    def parse_root(self) -> ET.Element:
        """Return the root element."""
        root = self._parse_file(self._path, ())
        element_count, pending = 0, [(root, 1, 1)]
        while pending:
            element, depth, copy_count = pending.pop()
            element_count += copy_count
            self._check_limit(depth, MAX_DEPTH, "levels of nested elements")
            self._check_limit(element_count, MAX_ELEMENTS, "elements, counting <replicate> copies")
            count = re.match(r"\s*\+?0*([1-9][0-9]{0,9})", element.get("count", ""))
            if element.tag == "replicate" and count:
                copy_count *= int(count[1])
            pending += [(child, depth + 1, copy_count) for child in element]
        return root

    def _check_limit(self, count: int, limit: int, unit: str) -> None:
        if count > limit:
            raise RecauditError(
                f"{self._path} with its includes has more than {limit:,} {unit}. Reduce it to the "
                "robot and its floor."
            )

    def _parse_file(self, path: Path, ancestors: tuple[Path, ...]) -> ET.Element:
        data = read_bytes(path, MAX_BYTES)
        if path.resolve() in ancestors:
            raise RecauditError(f"{path} includes itself. Remove that <include>.")
        self._byte_count += len(data)
        self._check_limit(self._byte_count, MAX_BYTES, "bytes")
        self._check_limit(len(ancestors), MAX_DEPTH // 5, "levels of nested includes")
        root = _parse_xml(data, path)
        self.directories.update((element, path.parent) for element in root.iter())
        for parent in [element for element in root.iter() if element.find("include") is not None]:
            children: list[ET.Element] = []
            for child in parent:
                if child.tag != "include":
                    children.append(child)
                    continue
                self._include_count += 1
                self._check_limit(self._include_count, MAX_INCLUDES, "<include> elements")
                name = child.get("file", "").replace("\\", "/")
                source = self._path.parent / name
                source = source if source.is_file() else path.parent / name
                children += self._parse_file(source, (*ancestors, path.resolve()))
            parent[:] = children
        return root


def replace_invalid_characters(text: str) -> str:
    """Make `text` valid XML: a non-UTF-8 byte becomes Latin-1, and a control code an escape."""

    def replace_match(match: re.Match[str]) -> str:
        code = ord(match[0])
        return chr(code - 0xDC00) if 0xDC80 <= code <= 0xDCFF else f"U+{code:04X}"

    return _INVALID_CHARACTER.sub(replace_match, text)


def _parse_xml(data: bytes, path: Path) -> ET.Element:
    """Return the first top-level element of `data`. MuJoCo ignores any later one."""
    if b"\0" in data[:4]:
        raise RecauditError(f"{path} is UTF-16 or binary, which MuJoCo rejects. Save it as UTF-8.")
    text = re.sub(r"\r\n?", "\n", data.partition(b"\0")[0].decode("utf-8-sig", "surrogateescape"))
    builder, open_tags, entities = ET.TreeBuilder(), list[str](), set[str]()

    def make_error(cause: str, offset: int) -> RecauditError:
        line = text.count("\n", 0, offset) + 1
        return RecauditError(f"{path} is not valid XML: {cause} at line {line}. Correct that line.")

    def iterate_tokens() -> Iterator[re.Match[str]]:
        offset = 0
        while token := _TOKEN.match(text, offset):
            yield token
            offset = token.end()
        raise make_error("malformed markup" if offset < len(text) else "unexpected end", offset)

    def decode_reference(match: re.Match[str]) -> str:
        if match[3] in entities and match[3] not in _PREDEFINED_ENTITIES:
            raise RecauditError(
                f"{path} uses the declared entity {match[0]}, and MuJoCo expands no entities. "
                "Replace each reference by its value."
            )
        if match[3]:
            return _PREDEFINED_ENTITIES.get(match[3], match[0])
        code = int(match[1]) if match[1] else int(match[2], 16)
        return chr(code) if 0 < code < 0xD800 or 0xDFFF < code <= 0x10FFFF else match[0]

    for token in iterate_tokens():
        if token["declaration"]:
            entities.update(re.findall(rf"ENTITY\s+({_NAME})", token["declaration"]))
        elif open_tags and (token["text"] or token["cdata"]):
            builder.data(token["cdata"] or _REFERENCE.sub(decode_reference, token["text"]))
        elif tag := token["tag"]:
            if not token["end"]:
                pairs = _ATTRIBUTE.findall(token["attributes"])
                attributes = {
                    key: _REFERENCE.sub(decode_reference, re.sub(r"[\t\n]", " ", value[1:-1]))
                    for key, value in pairs
                }
                if len(attributes) < len(pairs):
                    raise make_error(f"duplicate attribute in <{tag}>", token.start())
                builder.start(tag, attributes)
                open_tags.append(tag)
                if len(open_tags) > MAX_DEPTH:
                    raise make_error(f"elements nested over {MAX_DEPTH} deep", token.start())
            if token["end"] or token["empty"]:
                if not open_tags or open_tags.pop() != tag:
                    raise make_error(f"mismatched tag </{tag}>", token.start())
                builder.end(tag)
                if not open_tags:
                    break
    return builder.close()
