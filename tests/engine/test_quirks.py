import pkgutil

from stoker.engine.quirks import QUIRKS


def test_each_quirk_names_a_workaround_that_exists():
    assert all(pkgutil.resolve_name(f"stoker.{quirk.workaround}") for quirk in QUIRKS)
