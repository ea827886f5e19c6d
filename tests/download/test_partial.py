import random
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from stoker.download.transfer import ByteRange, PartialFile, journalled_bytes, split
from tests.support.hub import sha256

DATA = random.Random(0).randbytes(200)
WHOLE = ByteRange(0, len(DATA))
positions = st.integers(0, len(DATA))
spans = st.lists(st.tuples(positions, positions).map(sorted), max_size=8)


def missing(partial):
    return {n for start, end in partial.gaps(WHOLE) for n in range(start, end)}


@given(written=spans, lost=spans, journal_length=st.integers(0, 300))
def test_only_intact_pieces_outlive_a_crash(written, lost, journal_length):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        with PartialFile(path) as partial:
            partial.recover(lambda: None)
            for start, end in written:
                partial.write(start, DATA[start:end])
            absent = set(range(len(DATA))).difference(*(range(*span) for span in written))
            assert missing(partial) == absent
            assert partial.held == journalled_bytes(path) == len(DATA) - len(absent)
        with Path(folder, "file.pieces").open("ab") as journal:
            journal.truncate(journal_length)
        data = Path(folder, "file.partial")
        data.touch()
        with data.open("r+b") as file:
            for start, end in lost:
                file.seek(start)
                file.write(bytes(end - start))

        with PartialFile(path) as partial:
            partial.recover(lambda: None)
            if journal_length >= 300 and not lost:
                assert missing(partial) == absent
            partial.write(0, DATA)
            partial.hash_more()
            assert partial.sha256 == sha256(DATA)
            partial.finish()
        assert (path.read_bytes(), list(Path(folder).iterdir())) == (DATA, [path])


@given(size=st.integers(1, 2**38), streams=st.integers(1, 64))
def test_parts_cover_a_file_exactly(size, streams):
    starts, ends = zip(*split(size, streams), strict=True)
    assert (*starts, size) == (0, *ends)
