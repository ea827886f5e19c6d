import os
import resource
import time

import pytest

from stoker.errors import InputError, StokerError
from stoker.models.own import KEEP_UPLOAD_SECONDS
from tests.support.hub import sha256

DATA = b"some bytes"
DIGEST = f"sha256:{sha256(DATA)}"


def send(store, data, digest=None):
    with store.upload(digest or f"sha256:{sha256(data)}", len(data)) as upload:
        upload.write(data[:3])
        upload.write(data[3:])
        upload.finish()


def kept(store):
    return [path.read_bytes() for path in store.root.glob("*/*") if path.stat().st_size]


def test_an_upload_outlasts_sweeps_for_an_hour(store):
    assert not store.has_blob(DIGEST)
    send(store, DATA)
    send(store, b"another")
    assert store.has_blob(DIGEST)
    long_ago = time.time() - KEEP_UPLOAD_SECONDS - 1
    os.utime(store.root / "uploads" / sha256(DATA), (long_ago, long_ago))
    send(store, b"another")
    assert kept(store) == [b"another"]


def test_other_bytes_and_broken_off_uploads_leave_nothing(store):
    with pytest.raises(InputError, match=f'digest mismatch, expected "{DIGEST}"'):
        send(store, b"other bytes", DIGEST)
    with store.upload(DIGEST) as upload:
        upload.write(DATA[:3])
    assert kept(store) == []


def test_two_uploads_of_one_blob_may_overlap(store):
    with store.upload(DIGEST) as slow:
        slow.write(DATA[:3])
        send(store, DATA)
        slow.write(DATA[3:])
        slow.finish()
    assert kept(store) == [DATA]


@pytest.mark.parametrize("digest", ["", "sha256:abc", "../" * 21 + "a", DIGEST + "\n"])
def test_only_a_digest_names_a_blob(store, digest):
    for attempt in (store.has_blob, store.upload):
        with pytest.raises(InputError, match="invalid digest format"):
            attempt(digest)


def test_a_lack_of_space_is_named_before_and_during_an_upload(store):
    with pytest.raises(StokerError, match=r"The upload needs .* Free some space"):
        store.upload(DIGEST, 2**60)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with store.upload(DIGEST) as upload, pytest.raises(StokerError, match="Free some space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            upload.write(bytes(100_000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert kept(store) == []


def test_a_blob_of_ollamas_need_not_be_sent(store, theirs):
    theirs.blob(DATA)
    assert store.has_blob(DIGEST)
