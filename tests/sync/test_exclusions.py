"""What was left out stays out."""

import shutil
from pathlib import Path

import pytest

import kvpack
from tests.sync.conftest import found, texts_in, write

FILES = {"docs/a.txt": "Menu.", "docs/secret/pay.txt": "Pay.", "docs/drafts/plan.txt": "Plan."}
PEM = "-----BEGIN {0}PRIVATE KEY-----\n{1}\n-----END {0}PRIVATE KEY-----\n"


@pytest.mark.parametrize("options", [{"exclude": ["secret", "drafts"]}, {"include": ["a.txt"]}], ids=str)
@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("moved", ["docs", "packs"])
def test_patterns_hold_when_either_folder_has_moved(build, moved, is_copied, options):
    write(FILES)
    build(**options)
    (shutil.copytree if is_copied else shutil.move)(moved, "deep/er")
    shutil.rmtree(moved, ignore_errors=True)
    source, output = ("deep/er", "packs") if moved == "docs" else ("docs", "deep/er")
    build(source, output)
    assert texts_in(output) == {"a.txt": "Menu."}


def test_exclusions_add_up_until_a_reset(build):
    write(FILES)
    build(exclude=["secret"])
    assert build(exclude=["drafts"]) == {
        "a.txt": "unchanged",
        "secret/pay.txt": "ignored",
        "drafts/plan.txt": "orphaned",
    }
    assert found("pay plan menu") == ["Menu."] and "drafts/plan.txt" in texts_in("packs")
    assert build(prune=True)["drafts/plan.txt"] == "pruned" and texts_in("packs") == {"a.txt": "Menu."}
    build(reset=True)
    assert found("pay plan menu") == ["Menu.", "Pay.", "Plan."]


@pytest.mark.parametrize("is_first", [False, True])
def test_what_a_subfolder_s_build_excluded_stays_out_of_that_subfolder(build, is_first):
    write({"docs/a.md": "Menu.", "docs/hr/b.txt": "Leave."})
    if not is_first:
        build()
    write({"docs/hr/pay.md": "Pay."})
    build("docs/hr", "packs/hr", exclude=["*.md"])
    build()
    assert sorted(texts_in("packs")) == ["a.md", "hr/b.txt"]


def test_a_link_is_followed_only_to_a_document_of_the_folder(build):
    write({"docs/a.txt": "Menu.", "docs/.env": "Token.", "docs/secret/pay.txt": "Pay.", "home/id": "Key."})
    for name, target in {"same": "a.txt", "out": "../home/id", "hidden": ".env", "pay": "secret/pay.txt"}.items():
        Path(f"docs/{name}.txt").symlink_to(target)
    statuses = build(exclude=["secret"])
    assert [statuses[f"{name}.txt"] for name in ("out", "hidden", "pay")] == ["ignored"] * 3
    assert texts_in("packs") == {"a.txt": "Menu.", "same.txt": "Menu."}
    Path("docs/a.txt").unlink()
    Path("docs/a.txt").symlink_to("../home/id")
    assert found("key menu") == []


def test_ignore_files_count_as_they_do_for_ripgrep(build, run):
    names = ["a.txt", "a.log", "keep.log", "out/b.txt", "sub/c.txt", "sub/d.txt", "top.txt", "sub/top.txt", "own.txt"]
    write({f"repo/data/docs/{name}": name for name in names})
    write(
        {
            "repo/.gitignore": "data/\n*.log\n",
            "repo/.git/info/exclude": "own.txt",
            "repo/data/docs/.ignore": "!keep.log",
        }
    )
    write({"repo/data/docs/.gitignore": "\ufeffout/\r\n/top.txt\r\n!\r\n", "repo/data/docs/sub/.gitignore": "d.txt"})
    result = run("build", "repo/data/docs", "-o", "packs", "--ratio", 1)
    assert sorted(texts_in("packs")) == ["a.txt", "keep.log", "sub/c.txt", "sub/top.txt"]
    assert "5 named by .gitignore" in result.out and "sub/d.txt" in result.out


def test_a_file_that_is_newly_ignored_leaves_the_search_at_once(build):
    write(FILES)
    build()
    library = kvpack.Library("packs")
    write({"docs/.gitignore": "secret\n"})
    assert found("pay menu", library) == ["Menu."]
    assert list(kvpack.check_sources(library.withdrawn).values()) == ["excluded"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("id.txt", PEM.format("OPENSSH ", "b3Bl" * 17)),
        ("old.txt", PEM.format("RSA ", "Proc-Type: 4,ENCRYPTED\n\n" + "MIIE" * 16)),
        ("account.json", '{"private_key": "' + PEM.format("", "MIIE" * 16).replace("\n", "\\n") + '"}'),
        ("age.txt", "AGE-SECRET-KEY-1" + "Q" * 58),
        ("team.toml", '[hr]\nkey = "0123456789abcdef"\nfolders = ["hr"]\n'),
    ],
    ids=lambda value: value[:12],
)
def test_keys_are_skipped_and_named(build, name, text):
    write({f"docs/{name}": text, "docs/a.txt": "A key opens with\n" + PEM.format("", "...")})
    assert build() == {name: "ignored", "a.txt": "built"}
    write({f"docs/{name}": "Harmless."})
    build()
    write({f"docs/{name}": text})
    assert [path.name for path in kvpack.Library("packs").withdrawn] == [f"{name}.safetensors"]
    build(prune=True)
    assert list(texts_in("packs")) == ["a.txt"]
