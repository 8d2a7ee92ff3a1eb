"""The folder of packs that a vLLM server offers, and whether they are of its model."""

import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from cachetools import LRUCache

from kvpack.engines.checkpoint import stored_in
from kvpack.engines.identity import Weight, check_design, identify_checkpoint, json_hash
from kvpack.engines.models import cached_commit, model_folder, portable_name, stop_ids_in
from kvpack.engines.prompt import Prompt
from kvpack.engines.transformers.architecture import architecture_of, empty_model
from kvpack.engines.transformers.identity import identify
from kvpack.engines.transformers.loading import load_tokenizer
from kvpack.engines.vllm.protocol import Server
from kvpack.errors import OptionError, PackError
from kvpack.format.contents import Contents, open_contents
from kvpack.format.files import SUFFIX, Stamp, list_tensor_files, read_header, stamp_of
from kvpack.format.header import PartInfo, check_identity, require_document
from kvpack.format.tensors import PartTensors

_FILES_OPEN = 128
_MOST_LOGPROBS = 20


class StoredPart(NamedTuple):
    """Its file stays open, so it can be read even after the pack has been replaced."""

    contents: Contents
    number: int

    @property
    def info(self) -> PartInfo:
        return self.contents.header.parts[self.number]

    @property
    def key(self) -> str:
        return f"{self.contents.header.prefix.checksum} {self.info.checksum}"

    def read(self) -> PartTensors:
        return self.contents.parts[self.number]()


class Packs:
    def __init__(self, folder: Path, config: Any) -> None:
        """config is vLLM's. Its model is described from the files that transformers reads, as a build does: vLLM has
        a configuration and a tokenizer of other kinds for Mistral's own repositories."""
        name, revision, self._folder = config.model_config.model, config.model_config.revision, folder
        own, self._tokenizer = load_tokenizer(name, revision)
        model = identify_checkpoint(identify(empty_model(own), self._tokenizer), _weights_of(name, revision))
        model = msgspec.structs.replace(model, name=portable_name(name), revision=cached_commit(name, revision))
        check_design(model, "vLLM")
        stops, most = (
            config.model_config.try_get_generation_config().get("eos_token_id"),
            config.model_config.max_logprobs,
        )
        self.server = Server(
            identifier="",
            model=model,
            architecture=architecture_of(own),
            vocabulary_size=own.vocab_size,
            stop_ids=sorted(stop_ids_in(stops)),
            max_tokens=config.model_config.max_model_len,
            num_logprobs=min(most, _MOST_LOGPROBS) if most > 0 else _MOST_LOGPROBS,
            takes_logit_bias=config.speculative_config is None,
        )
        self.server.identifier = json_hash(self.server)
        self._open = functools.lru_cache(_FILES_OPEN)(self._checked)
        self._recent = LRUCache[str, StoredPart](_FILES_OPEN)  # An answer can outlive the file that it began with.
        self._checksums: dict[str, tuple[Stamp | None, list[str]]] = {}
        self._paths: dict[str, str] = {}
        self._list()

    def named(self, name: str, number: int | None, token_ids: list[int]) -> tuple[StoredPart, list[int]]:
        """The part that an ordinary chat names, and the tokens that follow it: the chat's own, less the prefix."""
        relative = Path(name.removesuffix(SUFFIX) + SUFFIX)
        if relative.is_absolute() or ".." in relative.parts or not os.path.isfile(path := self._folder / relative):
            raise PackError(f"There is no pack {name!r:.200} in {self._folder}.")
        contents = self._open(path, stamp_of(path))
        count, settings = len(contents.header.parts), contents.header.settings
        if number not in range(1, count + 1) and (number is not None or count > 1):
            raise OptionError(f'{path} has {count:,} parts. Name one, as "part", from 1.')
        prompt = Prompt(self._tokenizer, settings.system, settings.template_args)
        # Some templates write today's date, so the request may start otherwise than the pack did.
        for prefix in (contents.prefix.token_ids.tolist(), prompt.prefix_ids()):
            if token_ids[: len(prefix)] == prefix:
                turn = prompt.text("\n\nA")[: -len(prompt.text("A"))] + token_ids[len(prefix) :]
                return StoredPart(contents, (number or 1) - 1), turn
        raise OptionError(f"The request does not start as {path} does. Send the system prompt that it was built with.")

    def with_checksum(self, checksum: str) -> StoredPart:
        """The part that has these very slots, wherever it is in the folder."""
        if checksum not in self._recent:
            if (path := self._paths.get(checksum)) is None or stamp_of(path) != self._checksums[path][0]:
                self._list()
            if (path := self._paths.get(checksum)) is not None:
                contents = self._open(Path(path), stamp_of(path))
                for number, info in enumerate(contents.header.parts):
                    if info.checksum == checksum and not info.is_pending:
                        self._recent[checksum] = StoredPart(contents, number)
        if checksum not in self._recent:
            raise PackError(f"A part is not in {self._folder}. Give vLLM the folder of the packs that you ask.")
        return self._recent[checksum]

    def _list(self) -> None:
        """Only the headers of files that have changed are read."""
        earlier, self._checksums = self._checksums, {}
        for path in list_tensor_files(str(self._folder)).files:
            stamp = stamp_of(path)
            with suppress(PackError):
                is_known = path in earlier and earlier[path][0] == stamp
                own = earlier[path][1] if is_known else [part.checksum for part in read_header(path).parts]
                self._checksums[path] = stamp, own
        self._paths = {checksum: path for path, (_, own) in self._checksums.items() for checksum in own}

    def _checked(self, path: Path, stamp: Stamp | None) -> Contents:
        """The stamp is only part of the cache's key, so that a changed file is opened anew."""
        contents, running = open_contents(path), self.server.model
        require_document(contents.header, path)
        check_identity(own := contents.header.model, running, path)
        if not np.allclose([*own.frequencies.values()], [*running.frequencies.values()], rtol=1e-4, atol=0):
            raise PackError(f"{path} comes from a model that was cast after loading. Rebuild it with kvpack build.")
        return contents


def _weights_of(name: str, revision: str | None) -> dict[str, Weight]:
    """The checkpoint's weights, since the running ones are fused and may be spread over several processes."""
    pattern = f"model*{SUFFIX}"
    tensors = stored_in(model_folder(name, revision, [pattern]).glob(pattern))
    return {key: each.weight() for key, each in tensors.items()}
