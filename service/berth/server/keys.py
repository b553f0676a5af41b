"""The valid API keys, with their names and patterns. No message here quotes a key file."""

import logging
import re
import stat
import threading
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from berth.errors import BerthError

if TYPE_CHECKING:  # Every command imports this module.
    from berth.engine.metrics import Metrics

logger = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
# The minimum length also catches most swapped columns, which would put a key in the log.
_KEY = re.compile(r"[!-~]{16,}")
_PATTERN = re.compile(r"[A-Za-z0-9*?][A-Za-z0-9._*?-]{0,127}")
_MOST_BYTES = 1024 * 1024
_POLL_SECONDS = 0.5


class Grant(NamedTuple):
    """An API key's name, and the models that it may use."""

    name: str
    patterns: frozenset[str] = frozenset("*")
    """The key reaches the models whose names match one of these."""

    @property
    def is_restricted(self) -> bool:
        return "*" not in self.patterns


Grants = dict[bytes, Grant]
"""Grants by the key's digest, so that a lookup's timing reveals nothing about a key."""


class Keys:
    """The valid keys, reloaded when their file changes. A broken file keeps the old keys."""

    def __init__(self, key: str | None, file: Path | None, metrics: "Metrics") -> None:
        self.are_required = bool(key or file)
        self._fixed = {_digest(key.encode()): Grant("default" if file else "")} if key else {}
        self._from_file = read_key_file(file) if file else {}
        self._fault = ""
        self._closing = threading.Event()
        if file:
            metrics.gauge(
                "key_file_failed",
                "Above 0 while --api-key-file cannot be used.",
                lambda: bool(self._fault),
            )
            threading.Thread(
                target=self._watch, args=[file], name="berth-keys", daemon=True
            ).start()

    def grant_of(self, key: bytes) -> Grant | None:
        """The grant of a key, or None if the key is wrong."""
        digest = _digest(key)
        return self._from_file.get(digest) or self._fixed.get(digest)

    def grant_of_bearer(self, authorization: bytes) -> Grant | None:
        """The grant of the key in an `Authorization` header, or None if it has no valid key."""
        scheme, _, key = authorization.partition(b" ")
        return self.grant_of(key.strip()) if scheme.lower() == b"bearer" else None

    def close(self) -> None:
        self._closing.set()

    def _watch(self, file: Path) -> None:
        """Poll the file's contents, since a swapped symlink may keep its time and size."""
        before: Grants | str = self._from_file
        while not self._closing.wait(_POLL_SECONDS):
            found: Grants | str
            try:
                found = read_key_file(file)
            except BerthError as error:
                found = str(error)
            if found == before:  # Two identical polls, or the file may be half written.
                self._take(found)
            before = found

    def _take(self, found: Grants | str) -> None:
        if isinstance(found, str):
            if found != self._fault:
                logger.error("The API keys stay as they were: %s", found)
            self._fault = found
        elif self._fault or found != self._from_file:
            self._from_file, self._fault = found, ""
            logger.info("Read --api-key-file again. Keys: %d", len(found))


def read_key_file(file: Path) -> Grants:
    """Read lines of `NAME KEY [PATTERN ...]`. A name has several keys during a rotation."""
    grants: Grants = {}
    by_name: dict[str, Grant] = {}
    for number, line in enumerate(_read_text(file).splitlines(), 1):
        if not (words := line.split()) or words[0].startswith("#"):
            continue
        where = f"line {number} of --api-key-file"
        key, grant = _parse_line(words, where)
        if grants.setdefault(_digest(key.encode()), grant).name != grant.name:
            raise BerthError(f"{where} gives an earlier key another name.")
        # Otherwise a rotation that forgot the patterns would open every model to the new key.
        if by_name.setdefault(grant.name, grant) != grant:
            raise BerthError(f"{where} must have the same patterns as its name's earlier line.")
    if not grants:
        raise BerthError("--api-key-file has no keys. Each line is a name, a space and a key.")
    return grants


def _parse_line(words: list[str], where: str) -> tuple[str, Grant]:
    if len(words) < 2:
        raise BerthError(f"{where} must be a name, a space and a key, and then any patterns.")
    name, key, *patterns = words
    if not _NAME.fullmatch(name):
        raise BerthError(
            f"{where} must start with a name: up to 64 ASCII letters, digits and ._@-, "
            "the first a letter or a digit."
        )
    if not _KEY.fullmatch(key):
        raise BerthError(f"{where} must have a key of at least 16 ASCII characters after its name.")
    if not all(map(_PATTERN.fullmatch, patterns)):
        raise BerthError(
            f"{where} must have only patterns after its key: model names, which may hold * and ?, "
            "with spaces between them. Versions, source ids and comments are not allowed there."
        )
    return key, Grant(name, frozenset(patterns or "*"))


def _read_text(file: Path) -> str:
    """Read the key file. No error names its path, which may be a key given to the wrong flag."""
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_BYTES:
            raise BerthError("--api-key-file must be a regular file of at most 1 MiB.")
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BerthError(f"cannot read --api-key-file: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BerthError("--api-key-file is not UTF-8. Save it as UTF-8.") from None


def _digest(key: bytes) -> bytes:
    return sha256(key).digest()
