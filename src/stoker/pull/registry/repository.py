"""One repository of a registry: its addresses, and requests to it that sign in when asked."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus

import msgspec

from stoker.download.failures import NetworkError, StatusError, TlsError, public
from stoker.download.web import NO_HEADERS, Response, location, origin, request
from stoker.errors import InputError, StokerError
from stoker.facts.reports import Progress
from stoker.pull.registry.auth import Authority
from stoker.settings import Settings
from stoker.store.names import DEFAULT_HOST, Name

OCI_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
# One token may have expired, and the next lack the scope.
_MAX_RENEWALS = 2
_MAX_QUOTED = 300
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class _Complaint(msgspec.Struct):
    code: str = ""
    message: str = ""


class _Complaints(msgspec.Struct):
    errors: list[_Complaint]


def blob_progress(verb: str, digest: str, done: int, size: int) -> Progress:
    return Progress(f"{verb} {digest.removeprefix('sha256:')[:12]}", done, size, digest=digest)


def require_accepted(response: Response) -> None:
    """Closes the answer to a write, which is not followed if it is a redirect."""
    response.close()
    if response.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise StokerError(
            f"{public(response.url)} redirects to {public(location(response))}. Push to that "
            "registry's own name."
        )


class Repository:
    def __init__(self, name: Name, settings: Settings, *, insecure: bool) -> None:
        self.name = name
        self.url = _registry_url(name, settings, insecure)
        self._authority = Authority(self.url, settings)

    def address(self, route: str) -> str:
        return f"{self.url}/v2/{self.name.repository}/{route}"

    def request(
        self,
        url: str,
        headers: Mapping[str, str] = NO_HEADERS,
        *,
        method: str = "GET",
        body: Callable[[], Iterable[bytes]] | None = None,
        timeout: float | None = None,
    ) -> Response:
        """One try. `body` is called anew if the request has to be repeated with a token."""
        send = functools.partial(request, url, method=method, timeout=timeout, proxy_loopback=False)
        is_own = origin(url) == origin(self.url)
        renewals = _MAX_RENEWALS if is_own else 0
        while True:
            proof = self._authority.header if is_own else None
            signed = {**headers, "Authorization": proof} if proof else headers
            try:
                return send(signed, body=body() if body else None)
            except StatusError as error:
                is_challenge = error.status == HTTPStatus.UNAUTHORIZED and not error.is_relayed
                challenges = error.headers.get_all("WWW-Authenticate", [])
                if not (is_challenge and renewals and self._authority.renew(challenges, proof)):
                    raise
            renewals -= 1

    @contextmanager
    def explained(self, prefix: str = "") -> Iterator[None]:
        """Gives a failure Ollama's words, which scripts and its command look for."""
        try:
            yield
        except TlsError as error:
            step = "For a registry without TLS, add --insecure; else check its certificate."
            raise StokerError(f"{prefix}{error.fault}. {step}") from error
        except StatusError as error:
            said = _said(error.body)
            if error.status in _DENIED and not error.is_relayed:
                raise self._denied(prefix, said) from error
            raise StokerError(f"{prefix}{error.status}: {said}{error}") from error
        except NetworkError as error:
            raise StokerError(f"{prefix}{error}") from error

    def _denied(self, prefix: str, said: str) -> StokerError:
        host = self.url.partition("://")[2]
        step = f"Check the name, and your login: STOKER_REGISTRY_AUTH=USER:PASSWORD@{host}."
        if host == DEFAULT_HOST:
            step = (
                "Use a name in your own namespace, and add this key at "
                f"https://ollama.com/settings/keys: {self._authority.key.public}"
            )
        return StokerError(f"{prefix}unauthorized: access denied. {said}{step}")


def _registry_url(name: Name, settings: Settings, insecure: bool) -> str:
    is_default = name.host.lower() == DEFAULT_HOST
    scheme, _, rest = (settings.registry_url if is_default else name.host).rpartition("://")
    url = f"{'http' if insecure else scheme.lower() or 'https'}://{rest}"
    with suppress(ValueError):
        if origin(url)[0] in ("http", "https") and origin(url)[1] and "@" not in rest:
            return url
    if is_default:
        raise InputError("STOKER_REGISTRY is not a registry's URL. Set it to https://HOST[:PORT].")
    raise InputError(f"{name.host} is not a host's name. Use HOST[:PORT]/NAMESPACE/MODEL.")


def _said(body: bytes) -> str:
    """The registry's own reason, as a sentence that is safe to print, or nothing."""
    text = body.decode(errors="replace")
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        complaints = msgspec.json.decode(text, type=_Complaints).errors
        text = "; ".join(complaint.message or complaint.code for complaint in complaints)
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip(" .")[:_MAX_QUOTED]
    return f"The registry says: {text}. " if text and not text.startswith("<") else ""
