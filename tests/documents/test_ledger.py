from kvpack.documents.following import LEDGER_FILE, LedgerEntry, SourceRoot, edit_ledger, read_ledger


def test_a_link_in_the_ledgers_place_is_replaced_and_not_written_through(tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    (tmp_path / LEDGER_FILE).symlink_to(tmp_path / "notes.txt")
    entries = {"a.safetensors": LedgerEntry("a", SourceRoot(".", "/", 1, 2), "a", "found")}
    edit_ledger(tmp_path, entries)
    assert read_ledger(tmp_path) == entries and (tmp_path / "notes.txt").read_text() == "Mine."
