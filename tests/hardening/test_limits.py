import math
import os
import subprocess
import sys
import zipfile
from fractions import Fraction
from pathlib import Path

import pypdfium2
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvpack
from tests.tiny import tiny_model

MODEL = tiny_model()


@pytest.mark.slow
def test_kills_a_full_disk_and_races_leave_every_pack_whole(tmp_path):
    command = [sys.executable, "-m", "tests.hardening.crashes", tmp_path, os.environ.get("KVPACK_TEST_KILLS", "10")]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert all(f"('{name}', 'killed'" in done.stdout for name in ("build", "append", "folder", "index"))


@given(
    text=st.text(min_size=1, max_size=120).filter(str.strip),
    repeats=st.sampled_from([1, 1, 3]),
    ratio=st.floats(0, 1, exclude_min=True),
    bits=st.sampled_from([4, 8, 16]),
    portable=st.booleans(),
)
def test_any_text_at_any_ratio_gives_finite_slots_within_the_budget(
    tokenizer, tmp_path_factory, text, repeats, ratio, bits, portable
):
    path = tmp_path_factory.mktemp("any") / "pack"
    kvpack.build(MODEL, tokenizer, text * repeats, ratio=ratio, bits=bits, portable=portable, effort="fast").save(path)
    pack = kvpack.load(path)
    pack.verify()
    assert kvpack.read_document(path).text == text * repeats
    assert all(0 < part.num_slots <= 4 * math.ceil(Fraction(str(ratio)) * part.num_tokens) for part in pack.parts)


def sparse(path, size, opening=b""):
    path.write_bytes(opening)
    os.truncate(path, size)


def zip_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(110_000_000))


def many_pages(path):
    pdf = pypdfium2.PdfDocument.new()
    for _ in range(20_001):
        pdf.new_page(9, 9).close()
    pdf.save(path)


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v")
@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.pdf", lambda path: sparse(path, 10**11), "more than 500 MB"),
        ("a.html", lambda path: sparse(path, 4 * 10**8), "more than 50 MB"),
        ("a.txt", lambda path: path.write_text("word " * 2_000_001), "10,000,000 characters"),
        ("a.docx", zip_bomb, "unpacks to over 100 MB"),
        ("a.pdf", many_pages, "20,000 pages"),
        ("a", lambda path: sparse(path, 10**10, (10**9).to_bytes(8, "little") + b'{"__metadata__":{"kvpack"'), "16 MB"),
        ("a.pdf", lambda path: sparse(path, 49 * 10**7), "Memory ran out"),
    ],
)
def test_what_is_past_a_limit_is_refused_in_400_megabytes(name, make, words, tmp_path):
    make(tmp_path / name)
    command = ["sh", "-c", 'ulimit -v 400000; exec "$@"', "-", sys.executable, "-m", "kvpack", "build", tmp_path / name]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    (tmp_path / name).unlink()
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and words in done.stderr


@pytest.mark.parametrize("source", ["doc.txt", "."])
def test_running_out_of_memory_in_torch_gives_advice(source, run, monkeypatch):
    monkeypatch.setattr("kvpack.compact.probing.LayerRecorder", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    result = run("build", source)
    assert result.status == 1 and "--part-tokens" in result.err
