"""Open a pack as its source is now. If that has changed, its text is read in place of the pack's slots."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from kvpack.ask.part_cache import PartCache
from kvpack.ask.parts import OpenPack
from kvpack.documents.following import Standing, with_present_text
from kvpack.engines.prompt import Prompt
from kvpack.errors import PackError
from kvpack.format.file import Contents
from kvpack.format.tensors import PartTensors, checksum, named, text_tensors, token_lengths


@dataclass(eq=False)
class _PresentText(OpenPack):
    """Its parts have no tokens until a model's prompt is at hand."""

    tokenised: OpenPack | None = None

    def for_prompt(self, prompt: Prompt) -> OpenPack:
        if self.tokenised is None:
            infos, readers = [], []
            for info, text in zip(self.header.parts, self.texts, strict=True):
                token_ids, ends = prompt.document(text)
                part = text_tensors(PartTensors(), text, token_ids, token_lengths(ends, text))
                infos.append(msgspec.structs.replace(info, tokens=len(token_ids), checksum=checksum(named(part))))
                readers.append(partial(replace, part))
            header = msgspec.structs.replace(self.header, parts=tuple(infos))
            contents = replace(self.contents, header=header, parts=readers)
            self.tokenised = OpenPack(contents, self.path, self.cache, self.key)
        return self.tokenised


def as_it_is_now(contents: Contents, standing: Standing, path: Path, cache: PartCache, key: Hashable) -> OpenPack:
    if standing.problem is not None:
        raise PackError(f"{path} does not answer, since {standing.problem}.")
    if standing.document is None:
        return OpenPack(contents, path, cache, key)

    def refuse() -> PartTensors:
        raise PackError(f"The source of {path} has changed, so it can only be asked. Build it again.")

    header, texts = with_present_text(contents.header, list(contents.texts()), standing.document)
    present = Contents(header, contents.prefix, [refuse] * len(texts), lambda: texts)
    return _PresentText(present, path, cache, (key, header.source.sha256))
