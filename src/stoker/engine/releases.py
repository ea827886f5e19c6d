"""llama.cpp's releases, as GitHub's API describes them.

Programs are attached to prereleases tagged `b1234`. A stable release (`v1.2.3`) has none: it names
the prerelease of the same commit in the file nightly-tag.txt.
"""

import re
from http import HTTPStatus
from typing import TypeVar

import msgspec

from stoker.download import StatusError, fetch
from stoker.errors import EngineError, InputError, NotFoundError
from stoker.facts.units import MIB
from stoker.files import decode_text

Document = TypeVar("Document")

_POINTER = "nightly-tag.txt"
_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MAX_DOCUMENT_BYTES = 8 * MIB


class Asset(msgspec.Struct, frozen=True):
    name: str
    browser_download_url: str
    size: int
    digest: str | None = None


class Release(msgspec.Struct, frozen=True):
    tag_name: str
    assets: tuple[Asset, ...]

    @property
    def has_programs(self) -> bool:
        return any("-bin-" in asset.name for asset in self.assets)


def find_release(api: str, tag: str | None) -> Release:
    """The release with that tag, or else the latest stable one."""
    api = api.rstrip("/")
    if tag:
        return _with_programs(api, _tagged(api, tag))
    latest = _get(f"{api}/latest", Release)
    if latest and (release := _with_programs(api, latest)).has_programs:
        return release
    for release in _get(f"{api}?per_page=10", list[Release]) or []:
        if release.has_programs:
            return release
    raise EngineError(
        f"{api} lists no release with programs. Check STOKER_RELEASES_URL, or run "
        "`stoker engine build`."
    )


def _with_programs(api: str, release: Release) -> Release:
    pointer = next((asset for asset in release.assets if asset.name == _POINTER), None)
    if release.has_programs or pointer is None:
        return release
    text = decode_text(fetch(pointer.browser_download_url, limit=1024), _POINTER)
    return _tagged(api, text.strip())


def _tagged(api: str, tag: str) -> Release:
    if not _TAG.fullmatch(tag):
        raise InputError(f"{tag!r} is not a release's tag. Give one such as b9222 or v1.0.0.")
    tag = f"b{tag}" if tag.isdecimal() else tag.lower()
    if release := _get(f"{api}/tags/{tag}", Release):
        return release
    raise NotFoundError(f"llama.cpp has no release {tag}. Check the tag, or leave it out.")


def _get(url: str, kind: type[Document]) -> Document | None:
    try:
        body = fetch(url, limit=_MAX_DOCUMENT_BYTES, headers={"Accept": "application/json"})
        return msgspec.json.decode(body, type=kind)
    except StatusError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        if error.headers.get("X-RateLimit-Remaining") == "0":
            raise EngineError(
                "GitHub has limited the requests from this address. Try again within the hour, "
                "or run `stoker engine build`."
            ) from error
        raise
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EngineError(
            f"{url} did not answer as GitHub's releases API does ({error}). "
            "Check STOKER_RELEASES_URL and any proxy."
        ) from error
