"""API keys: the file that `stoker key` keeps, and the keyring that a server checks callers with.

Only the keys' hashes are stored. Once a server has needed a key it needs one until it stops,
whatever becomes of the file.
"""

import hashlib
import logging
import os
import re
import secrets
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from stoker.errors import InputError, NotFoundError, StokerError, UnavailableError
from stoker.files import NewerFormatError, load_record, locked, save_record
from stoker.kvcache.callers import LOCAL, owner_of
from stoker.settings import Paths

log = logging.getLogger("stoker")

_FORMAT = 1
_PREFIX = "sk-stoker-"
_NAME = re.compile(r"\w[\w.@+-]{0,63}")
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Time = Annotated[int, msgspec.Meta(ge=0, le=2**36)]


@dataclass(frozen=True)
class Key:
    name: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    manages: bool
    rate: _Positive | None
    """Requests a minute."""
    concurrency: _Positive | None
    created_at: _Time
    revoked_at: _Time | None = None
    """A revoked key stays in the file, so that it is refused even where a flag gives it."""


@dataclass(frozen=True)
class _Record:
    keys: list[Key]


@dataclass(frozen=True)
class KeyOwner:
    """Who a caller is, and what their key allows."""

    owner: str
    """Whose conversations it may continue."""
    name: str | None = None
    manages: bool = True
    rate: int | None = None
    concurrency: int | None = None

    @classmethod
    def of(cls, key: Key) -> "KeyOwner":
        return cls(owner_of(key.sha256), key.name, key.manages, key.rate, key.concurrency)


ANYBODY = KeyOwner(LOCAL)
"""Every caller of a server that needs no key."""


class KeyFile:
    def __init__(self, paths: Paths) -> None:
        self.path = paths.data / "keys.json"

    def signature(self) -> tuple[int, ...] | None:
        """Returns a value that changes when the file does, or None if nothing has its name."""
        try:
            status = os.lstat(self.path)
            if stat.S_ISLNK(status.st_mode) and self.path.exists():
                status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self._unusable(error.strerror) from error
        return status.st_ino, status.st_size, status.st_ctime_ns

    def keys(self) -> list[Key]:
        """Returns all keys, the revoked ones too."""
        if self.signature() is None:
            return []
        try:
            record = load_record(self.path, _Record, _FORMAT)
        except NewerFormatError:
            raise
        except OSError as error:
            raise self._unusable(error.strerror) from error
        except (StokerError, RecursionError) as error:
            raise self._unusable(f"it is damaged ({error.__cause__ or 'not text'})") from error
        if record is None:
            raise self._unusable("it is a link to nothing")
        return record.keys

    def valid_keys(self) -> list[Key]:
        return [key for key in self.keys() if key.revoked_at is None]

    def create(self, name: str, manages: bool, rate: int | None, concurrency: int | None) -> str:
        """Returns the key, which nothing can recover later."""
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name[:80]!r} cannot name a key. Use up to 64 letters, digits and _ . @ + -."
            )
        secret = _PREFIX + secrets.token_hex(24)
        with self._changing() as keys:
            if _named(keys, name):
                raise InputError(f"There is a key {name}. Revoke it first, or choose another name.")
            keys.append(Key(name, digest_of(secret), manages, rate, concurrency, int(time.time())))
        return secret

    def revoke(self, name: str) -> Key:
        with self._changing() as keys:
            if (key := _named(keys, name)) is None:
                raise NotFoundError("No key has that name. `stoker key list` shows the names.")
            keys[keys.index(key)] = replace(key, revoked_at=int(time.time()))
        return key

    @contextmanager
    def _changing(self) -> Iterator[list[Key]]:
        with locked(self.path.with_suffix(".lock")):
            keys = self.keys()
            yield keys
            save_record(self.path, _Record(keys), _FORMAT)

    def _unusable(self, cause: str | None) -> StokerError:
        return StokerError(
            f"Cannot read the keys in {self.path}: {cause}. Restore the file, or delete it and "
            "create the keys again before you start a server."
        )


class Keyring:
    """Holds the keys that a server was given, and those of the key file as it is now."""

    def __init__(self, given: Iterable[str], file: KeyFile | None) -> None:
        """Without a file the server is private, and its key stands for the local user."""
        self._file = file
        self._given = {digest_of(key): KeyOwner(owner_of(key) if file else LOCAL) for key in given}
        self._stored: dict[str, KeyOwner] = {}
        self._signature: tuple[int, ...] | None = None
        self._fault = ""
        self._is_closed = bool(self._given)
        if file:
            self._read(file, file.signature())

    def has_several_owners(self) -> bool:
        return len(self._given) + len(self._stored) > 1

    def needs_key(self) -> bool:
        self._refresh()
        return self._is_closed

    def holder(self, offered: Iterable[str]) -> KeyOwner | None:
        """Returns the owner of the first valid key, or None if the caller is refused."""
        if not self.needs_key():
            return ANYBODY
        for digest in map(digest_of, filter(None, offered)):
            if found := self._stored.get(digest) or self._given.get(digest):
                return found
        if self._fault:
            raise UnavailableError("The server cannot read its keys. Its log says why.")
        return None

    def _refresh(self) -> None:
        if self._file is None:
            return
        try:
            if (signature := self._file.signature()) != self._signature or self._fault:
                self._read(self._file, signature)
                self.announce()
        except StokerError as error:
            if self._fault != str(error):
                log.error("%s Until then, its keys are refused.", error)
            self._stored, self._fault, self._is_closed = {}, str(error), True

    def _read(self, file: KeyFile, signature: tuple[int, ...] | None) -> None:
        keys = file.keys()
        self._stored = {key.sha256: KeyOwner.of(key) for key in keys if key.revoked_at is None}
        for key in keys:  # Or exporting STOKER_API_KEY before `serve` would lift a key's limits.
            self._given.pop(key.sha256, None)
        self._signature, self._fault = signature, ""
        self._is_closed |= signature is not None

    def announce(self) -> None:
        if count := len(self._stored) + len(self._given):
            log.info("Callers need a key; %d %s valid", count, "is" if count == 1 else "are")
        else:
            log.warning("No key is valid, so all callers are refused. Run `stoker key create`.")


def digest_of(secret: str) -> str:
    """A fast hash is enough, since stored keys are random and cannot be guessed."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def _named(keys: list[Key], name: str) -> Key | None:
    valid = (key for key in keys if key.revoked_at is None)
    return next((key for key in valid if key.name.casefold() == name.casefold()), None)
