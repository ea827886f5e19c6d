"""What was deleted, or was never to be stored, stays off the disk."""

import asyncio
import signal
import time

import pytest

from stoker.kvcache import callers
from stoker.kvcache.callers import owner_of
from stoker.kvcache.prompts import Trace
from stoker.kvcache.slots import Costs
from stoker.kvcache.snapshots import Folder, Snapshot, forget_conversation
from stoker.kvcache.transfers import SnapshotStore
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.conversations import Conversation, files, saved
from tests.support.server import wait_until


@pytest.mark.parametrize(
    "command",
    [
        ("key", "revoke", "ada"),
        pytest.param(("cache", "clear"), marks=pytest.mark.full),
        pytest.param(("cache", "clear", "chat"), marks=pytest.mark.full),
    ],
    ids=" ".join,
)
@pytest.mark.full
def test_a_server_does_not_write_again_what_a_command_deleted(stored, start, home, command):
    key = stoker("key", "create", "ada").stdout.strip()
    talk = Conversation(1, key=key)
    with start("--alias", "chat") as server:
        talk.turn(server)
        wait_until(lambda: files(home, "*.json"))
        talk.turn(server)
        server.process.send_signal(signal.SIGSTOP)  # Or it may save before the command starts.
        try:
            stoker(*command)
        finally:
            server.process.send_signal(signal.SIGCONT)
    assert files(home) == []


def test_deleting_a_conversation_forgets_all_its_branches_and_nobody_elses(start, home):
    def talk(seed, key, name):
        conversation = Conversation(seed, key=key)
        conversation.headers["X-Stoker-Conversation"] = name
        return conversation

    def delete(key):
        bearer = {"Authorization": f"Bearer {key}"}
        return server.call("/stoker/conversations/one", None, bearer, "DELETE").json["deleted"]

    with start("--api-key", "ada,bob", "-np", 1) as server:
        for each in (talk(1, "bob", "one"), talk(2, "ada", "one")):
            each.turn(server)
            each.turn(server)
        (edited := talk(3, "ada", "one")).turn(server)
        wait_until(lambda: len(files(home, "*.json")) >= 2)
        assert delete("ada") >= 1
        edited.headers["Cache-Control"] = "no-store"
        assert edited.turn(server) == 0
    assert [snapshot["owner"] for snapshot in saved()] == [owner_of("bob")]
    assert forget_conversation(load_settings().paths, "one") == 1
    assert files(home) == []


def _commit(vault, asked_at, meanwhile=lambda: None):
    async def commit():
        (part := vault.folder.begin("a")).write_bytes(b"x")
        meanwhile()
        snapshot = Snapshot("a", "m", "w", "k", "ada", 1, 1, 1, None, Trace())
        vault.commit(part, snapshot, (), asked_at, Costs(1))
        await vault.settle()

    asyncio.run(commit())
    return len(vault.folder.snapshots())


def test_what_is_forgotten_during_its_save_is_deleted_and_a_later_turn_is_kept():
    vault, other = SnapshotStore(load_settings()), Folder(load_settings().paths)
    assert _commit(vault, time.time(), lambda: other.forget(callers.of_owner("ada"))) == 0
    assert _commit(vault, time.time(), lambda: other.forget(callers.of_owner("bob"))) == 1


def test_a_turn_that_is_older_than_the_marks_are_kept_is_not_saved():
    assert _commit(SnapshotStore(load_settings()), time.time() - 25 * 3600) == 0
