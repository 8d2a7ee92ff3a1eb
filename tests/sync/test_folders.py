import json
import os

import pytest

import kvpack
from kvpack.sync import worker
from tests.tiny import TEXT, tiny_model


@pytest.fixture
def docs(tmp_path):
    for name in ("a.txt", "sub/b.md", "sub/deep/c.py", ".git/d.txt", "photo.png"):
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_text(f"This is {name}.")
    return tmp_path / "docs"


@pytest.fixture
def build(model_folder):
    def build(*arguments, **options):
        results = kvpack.build_folder(*arguments, **{"model": str(model_folder), "effort": "fast", **options})
        return {result.name: result.status for result in results if result.status != "ignored"}

    return build


def packs_in(folder):
    return [path.relative_to(folder).as_posix().removesuffix(".safetensors") for path in kvpack.find_packs(folder)]


ALL = ["a.txt", "sub/b.md", "sub/deep/c.py"]


def test_the_tree_is_mirrored_with_one_load_and_a_bad_file_fails_alone(docs, build, tmp_path, monkeypatch):
    loads, load = [], worker.load_weights
    monkeypatch.setattr(worker, "load_weights", lambda *args, **options: loads.append(1) or load(*args, **options))
    (docs / "bad.pdf").write_text("%PDF-")
    (docs / "gone.txt").symlink_to("nowhere")
    assert build(docs, tmp_path / "packs") == dict.fromkeys(ALL, "built") | {"bad.pdf": "failed", "gone.txt": "failed"}
    assert (packs_in(tmp_path / "packs"), loads) == (ALL, [1])


def test_only_what_changed_in_text_settings_or_model_is_built_again(docs, build, tokenizer, tmp_path):
    build(docs)
    (docs / "a.txt").write_text("New.")
    (docs / "sub/b.md").write_bytes("This is sub/b.md.".encode("utf-16"))
    assert list(build(docs).values()) == ["built", "unchanged", "unchanged"]
    assert packs_in(docs) == ALL
    tiny_model(seed=1).save_pretrained(tmp_path / "other")
    tokenizer.save_pretrained(tmp_path / "other")
    one = {"include": ["a.txt"]}
    for change in ({"ratio": 0.3}, {"keep_text": False}, {"max_size": 20_000}, {"model": str(tmp_path / "other")}):
        assert [build(docs, **one, **change)["a.txt"] for _ in range(2)] == ["built", "unchanged"]


def test_an_interrupted_build_resumes(docs, build):
    def interrupt(result):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(docs, on_result=interrupt)
    (draft := docs / ".kvpack-left.tmp").touch()
    os.utime(draft, (0, 0))
    assert list(build(docs).values()) == ["unchanged", "built", "built"] and not draft.exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["*.MD", "photo.png"]}, ["photo.png", "sub/b.md"]),
        ({"include": ["**/*.txt"]}, ["a.txt"]),
        ({"exclude": ["deep/"]}, ["a.txt", "sub/b.md"]),
        ({"include": ["sub/*"], "exclude": ["*.py"]}, ["sub/b.md"]),
    ],
)
def test_include_and_exclude(docs, build, options, expected):
    assert list(build(docs, dry_run=True, **options)) == expected


def test_prune_removes_only_its_own_packs_whose_source_is_gone(docs, build, pack, tmp_path):
    build(docs, packs := tmp_path / "packs")
    pack.save(packs / "ferry.txt.safetensors")
    (docs / "a.txt").unlink()
    assert build(docs, packs, prune=True, dry_run=True)["a.txt"] == "pruned" and "a.txt" in packs_in(packs)
    build(docs, packs, prune=True, include=["*.py"])
    assert packs_in(packs) == ["ferry.txt", *ALL[1:]]


def test_a_dry_run_writes_nothing_and_foresees_tokens_and_disk(docs, model_folder, tmp_path):
    (docs / "a.txt").write_text(TEXT * 5)
    options = {"model": str(model_folder), "include": ["a.txt"], "effort": "fast"}
    (planned,) = kvpack.build_folder(docs, tmp_path / "packs", dry_run=True, **options)
    assert not (tmp_path / "packs").exists()
    (built,) = kvpack.build_folder(docs, tmp_path / "packs", **options)
    assert (planned.tokens, planned.parts) == (built.tokens, built.parts) and planned.seconds > 0
    assert built.bytes <= planned.bytes < 1.3 * built.bytes


def test_records_keep_their_fields_and_ids_never_become_paths(build, tmp_path):
    records = [{"id": name, "text": f"Record {number}.", "url": number} for number, name in enumerate(["../A", "a", 7])]
    lines = [json.dumps(record) for record in records]
    (source := tmp_path / "r.jsonl").write_text("\n".join([*lines, lines[1], "{", '{"id": 1}']))
    assert list(build(source, records=True).values()) == ["built"] * 3 + ["failed"] * 3
    found = kvpack.Library(tmp_path).search("0")
    assert [(each.name, each.fields, each.path.parent.name) for each in found] == [
        ("../A", {"url": 0}, "r.jsonl.packs")
    ]
    source.write_text("\n".join([lines[0], "{"]))
    assert "pruned" not in build(source, records=True, prune=True).values()
    source.write_text(lines[0])
    assert build(source, records=True, prune=True) == {"../A": "unchanged", "7": "pruned", "a": "pruned"}


def test_a_pack_is_rebuilt_from_its_own_text_with_its_own_settings(docs, model_folder):
    options = {"model": str(model_folder), "system": "Be brief.", "effort": "fast"}
    (docs / "sub/b.md").write_text(f"# Ferry\n\n{TEXT * 4}")
    old = kvpack.build_file(docs / "sub/b.md", ratio=1, **options).path
    expected = kvpack.build_file(docs / "sub/b.md", docs / "sub/direct", ratio=0.1, **options).path
    assert kvpack.build_file(old, ratio=0.1).path == old and old.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("value", [4, None])
def test_an_unknown_keyword_is_refused(run, pack_path, value):
    for command in (kvpack.build_file, kvpack.build_folder):
        with pytest.raises(TypeError, match="quantise"):
            command("doc.txt", quantise=value)
    with pytest.raises(TypeError, match="quantise"):
        kvpack.append_file(pack_path, "doc.txt", quantise=value)
