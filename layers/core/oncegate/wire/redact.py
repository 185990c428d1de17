"""Take secrets out of text that is logged, stored or shown as evidence.

Arguments on their way upstream and results on their way to the agent never pass through here.
The text comes from upstreams, so every pattern runs in linear time.
"""

import json
import re
import threading
from collections.abc import Sequence
from urllib.parse import quote, quote_plus

from oncegate.wire.json import Buffer, loads, text

MASK = "[redacted]"

_SHORTEST = 4  # Masking anything shorter would only garble ordinary words.
_LOOKED_BEYOND = 16_384
_MOST_REMEMBERED = 4096  # Tokens rotate for as long as the process lives.

# Looking ahead at the first letter halves the cost of a search.
_SECRET_NAME = (
    r"(?=[acpst])(?:authorization|cookie|passw(?:or)?d|secret|(?:api|access|private)[-_]?key|signature"
    r"|(?<!progress)(?<!page)(?<!page_)token)"
)
_NAMES_A_SECRET = re.compile(_SECRET_NAME + '"$', re.I)
_NAMES_A_SECRET_WORD = re.compile(rf"(?:{_SECRET_NAME}|[-_]key)$", re.I)
# The first group of each pattern is kept.
_SHAPES = [
    re.compile(r"(://)[^\s/@:\"]*+:[^\s/@\"]++(?=@)"),
    re.compile(r"(\b(?:Bearer|Basic) ++)(?![a-z_]++(?![\w+/~-]))[\w.~+/-]{8,}+=*+"),
    re.compile(
        rf"({_SECRET_NAME}(?:\\?[\"'] ?[:=] ?\\?[\"']|=\\?[\"']?|: (?=[^\s\"]{{0,40}}\d)))"
        r"(?:(?:Bearer|Basic) )?+(?!\[redacted)[^\s\"'&,;\\]++",
        re.I,
    ),
    re.compile(
        r"()(?<![\w-])(?:eyJ[\w-]{6,}+\.[\w-]{6,}+\.[\w-]*+|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}+"
        r"|(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|og[a-z]?_)[\w-]{16,}+)"
    ),
    re.compile(r"()-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*+"),
]
# Each shape and each secret's name has one of these, and most texts have none.
_HINT = re.compile(
    rf"(?i:{_SECRET_NAME})|://|Bearer |Basic |eyJ|A[KS]IA|AIza|sk-|k_live_|k_test_|gh[pousr]_|github_pat_"
    r"|glpat-|xox|og[a-z]?_|-BEGIN "
)
_STRING = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*+:\s*+)?')


class Redactor:
    """Masks the secrets that this gateway has read, besides whatever looks like one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._remembered: dict[str, None] = {}
        self._known: list[str] = []  # Longest first.

    def remember(self, secret: str) -> None:
        """Mask this value from now on, also as JSON or a URL would spell it."""
        if len(secret) < _SHORTEST or secret in self._remembered:
            return
        escaped, octets = json.dumps(secret)[1:-1], secret.encode(errors="replace")
        spellings = [secret, escaped, escaped.replace("/", "\\/")]
        spellings += [quote(octets), quote(octets, safe=""), quote_plus(octets)]
        with self._lock:
            self._remembered.update(dict.fromkeys(spellings))
            for oldest in list(self._remembered)[:-_MOST_REMEMBERED]:
                del self._remembered[oldest]
            self._known = sorted(self._remembered, key=len, reverse=True)

    def redact(self, text: str) -> str:
        return redact(text, self._known)

    def mask(self, text: str) -> str:
        """Only the secrets that it knows, for a text in which all else must stay as it is."""
        for secret in self._known:
            text = text.replace(secret, MASK)
        return text

    def excerpt(self, text: str, limit: int, *, cut: bool = False, also: Sequence[str] = ()) -> str:
        """`also` holds more to mask, in this text alone."""
        return excerpt(text, limit, self._with(also), cut=cut)

    def redact_json(self, data: Buffer, *, also: Sequence[str] = ()) -> bytes:
        return redact_json(data, self._with(also))

    def summary(self, json_text: Buffer, limit: int) -> str:
        return self.excerpt(self.redact_json(json_text).decode(), limit)

    def last_lines(self, text: str, *, cut: bool, also: Sequence[str] = ()) -> list[str]:
        """A log's last ten, shortened. `cut` says that `text` is only its end."""
        known = self._with(also)
        clean = redact(text, known)[max(map(len, known), default=0) if cut else 0 :]
        return [excerpt(line, 200) for line in list(filter(str.strip, clean.splitlines()))[-10:]]

    def _with(self, also: Sequence[str]) -> Sequence[str]:
        return sorted([*self._known, *also], key=len, reverse=True) if also else self._known


def secret_words(given: Sequence[object]) -> list[str]:
    """What a command line's names mark as secret: the value in `--token X`, `--key=X` and `API_KEY=X`."""
    words = [each if isinstance(each, str) else "" for each in given]  # The others refer to secrets.
    found = []
    for before, word in zip(["", *words], words, strict=False):
        name, sign, value = word.partition("=")
        if before.startswith("-") and _NAMES_A_SECRET_WORD.search(before) and not word.startswith("-"):
            found.append(word)
        elif sign and value and _NAMES_A_SECRET_WORD.search(name):
            found.append(value)
    return found


def redact(text: str, known: Sequence[str] = ()) -> str:
    """Only whole secrets match. If a part did, whoever writes the text could guess one piece by piece."""
    for secret in known:
        text = text.replace(secret, MASK)
    if not _HINT.search(text):
        return text
    for shape in _SHAPES:
        text = shape.sub(_masked, text)
    return text


def excerpt(text: str, limit: int, known: Sequence[str] = (), *, cut: bool = False) -> str:
    """At most `limit` bytes of printable, redacted text. `cut` says that `text` is only a beginning."""
    head = redact(text[: limit + _LOOKED_BEYOND], known)
    if known and (cut or len(text) > limit + _LOOKED_BEYOND):
        # The cut may have fallen inside a secret. How much goes must not depend on whether it did.
        head = head[: -max(map(len, known))]
    head = head[: limit + 1]
    if not head.isprintable():
        head = "".join(char if char.isprintable() else " " for char in head)
    printable = head.encode()
    if len(printable) <= limit:
        return printable.decode()
    return printable[: limit - 3].decode(errors="ignore") + "..."


def redact_json(data: Buffer, known: Sequence[str] = ()) -> bytes:
    """Redact each string of a valid JSON text, and leave the rest as written."""
    source, secret_at = text(data), -1
    if not ("\\" in source or _HINT.search(source) or any(secret in source for secret in known)):
        return source.encode()

    def replace(found: re.Match[str]) -> str:
        nonlocal secret_at
        value = loads(found["string"])
        clean = MASK if found.start() == secret_at else redact(value, known)
        if found["colon"] and _NAMES_A_SECRET.search(found["string"]):
            secret_at = found.end()
        return found[0] if clean == value else json.dumps(clean) + (found["colon"] or "")

    return _STRING.sub(replace, source).encode()


def _masked(found: re.Match[str]) -> str:
    return found[1] + MASK
