"""Time and peak memory of `kvpack build` as a document grows. Each length runs in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

from documents import make_parser, read_documents
from report import print_table
from transformers import AutoTokenizer

sys.path.append(str(Path(__file__).parents[1]))
from tests.tiny import tiny_model, tiny_tokenizer


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--tiny", action="store_true", help="A tiny random model with a long window: one part.")
    arguments = parser.parse_args()
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        if arguments.tiny:
            tiny_model(max_position_embeddings=65_536).save_pretrained(folder)
            tiny_tokenizer().save_pretrained(folder)
        model = folder if arguments.tiny else arguments.model
        tokenizer, texts, token_ids = AutoTokenizer.from_pretrained(model), cycle(read_documents(arguments)), []
        while len(token_ids) < max(arguments.tokens):
            token_ids += tokenizer(next(texts).text + "\n\n", add_special_tokens=False, verbose=False).input_ids
        for count in arguments.tokens:
            (path := Path(folder, "document.txt")).write_text(tokenizer.decode(token_ids[:count]))
            command = [sys.executable, "-m", "kvpack", "build", path, "-m", model, "--effort", arguments.effort]
            command += ["--device", arguments.device, "--dtype", arguments.dtype, "--json"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                report, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            sizes = (f"{report['tokens']:,}", str(len(report["parts"])), f"{report['file_bytes'] / 1e6:.1f} MB")
            lines.append([*sizes, f"{report['seconds']:.0f} s", f"{peak / 2**30:.2f} GiB"])
            print(*lines[-1], flush=True)
    print_table(["Tokens", "Parts", "File", "Time", "Peak memory"], lines)


if __name__ == "__main__":
    main()
