"""Find a GGUF by its path, by its name in Ollama's store, or as owner/repo:quant on the hub. This needs no NumPy."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kvpack.errors import ModelError, OptionError, cause_of, some_of
from kvpack.machine import hub_snapshots
from kvpack.progress import Progress, silent

MAGIC = b"GGUF"

# Ollama's names and store are as in its types/model/name.go and server/images.go.
_NAME = re.compile(
    r"(?:(?:(?:https?://)?(?P<host>\w[\w-]*[.:][\w.:-]+)/)?(?P<owner>\w[\w.-]*)/)?(?P<model>\w[\w.-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?"
)
OLLAMA_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama")
_OLLAMA_LAYER = "application/vnd.ollama.image."

# A file of a repository is chosen as by find_best_model in llama.cpp's common/download.cpp.
_USUAL_TAGS = ("Q4_K_M", "Q8_0")
_NO_MODEL = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
_SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


class Located(NamedTuple):
    name: str
    """The name in full, by which a pack finds the model again."""
    paths: tuple[Path, ...] = ()
    """The files, unless they have yet to be downloaded."""
    revision: str | None = None
    on_hub: tuple[tuple[str, int], ...] = ()
    """The names and sizes of the files to download."""
    has_ollama_template: bool = False

    @property
    def repository(self) -> str:
        return self.name.partition(":")[0]


def is_gguf(name: str | Path | None) -> bool:
    """Whether the name stands for a GGUF, which need not exist. This asks no server."""
    if not name or os.path.isdir(name):
        return False
    if _is_path(name := str(name)):
        return True
    if (parts := _NAME.fullmatch(name)) is None:
        return False
    if parts["tag"] or parts["host"] or _is_gguf_repository(parts):
        return True
    # A name such as gpt2 could be Ollama's or the hub's. One that has been downloaded from the hub keeps its meaning.
    return bool(_ollama_manifests(parts)) and not any(hub_snapshots(name, None))


def locate(name: str, revision: str | None) -> Located:
    """Where a GGUF's files are. The hub is asked only for a model that is not on this machine."""
    parts = None if _is_path(name) else _NAME.fullmatch(name)
    if parts and revision is None and (manifests := _ollama_manifests(parts)):
        model, tag = name[: parts.end("model")], parts["tag"] or "latest"
        if tag.lower() not in manifests:
            pulled = some_of([f"{model}:{each.name}" for each in manifests.values()], 10)
            raise ModelError(f"Ollama has {pulled}, but no {model}:{tag}. Name one of them, or run: ollama pull {name}")
        return _in_ollama(f"{model}:{tag}", manifests[tag.lower()])
    if parts and parts["owner"] and not parts["host"]:
        repository, _, tag = name.partition(":")
        return _downloaded(repository, tag, revision) or _on_hub(repository, tag, revision)
    if revision is not None:
        raise OptionError(f"{name} is a GGUF from outside the hub, which has no revisions. Leave out --revision.")
    if parts:
        raise ModelError(_not_in_ollama(name))
    return locate_file(name)


def locate_file(name: str | Path) -> Located:
    paths = tuple(map(Path, _all_parts(os.path.abspath(name))))  # noqa: PTH100 (The hub's links lead to bare hashes.)
    if missing := [path for path in paths if not os.path.isfile(path)]:
        remedy = "Put all parts of the model in one folder." if len(paths) > len(missing) else "Check the name."
        raise ModelError(f"Cannot read {missing[0]}: there is no such file. {remedy}")
    return Located(str(paths[0]), paths)


def download(located: Located, progress: Progress = silent) -> Located:
    if located.paths:
        return located
    from huggingface_hub import hf_hub_download

    files, sizes = zip(*located.on_hub, strict=True)
    more = f" and {len(files) - 1} more" if files[1:] else ""
    progress(f"Downloading {files[0]}{more} ({sum(sizes) / 1e9:.1f} GB) from {located.repository}, once", 0, 0)
    with hub_errors(located.name):
        paths = [hf_hub_download(located.repository, file, revision=located.revision) for file in files]
    return located._replace(paths=tuple(map(Path, paths)), on_hub=())


def _is_path(name: str) -> bool:
    if name.lower().endswith(".gguf"):
        return True
    if os.path.isfile(name):  # Ollama's blobs have no suffix.
        with suppress(OSError), Path(name).open("rb") as file:
            return file.read(4) == MAGIC
    return False


def _is_gguf_repository(parts: re.Match[str]) -> bool:
    return bool(parts["owner"]) and parts["model"].lower().endswith("-gguf")


def _all_parts(file: str) -> list[str]:
    """The files of a model that llama-gguf-split has cut up, given any of them."""
    if (split := _SPLIT.fullmatch(file)) is None or not int(split[2]):
        return [file]
    return [f"{split[1]}-{number + 1:05}-of-{split[2]}.gguf" for number in range(int(split[2]))]


# Ollama


def _ollama_stores() -> list[Path]:
    """The user's shell need not have the variable that Ollama's service has, so the usual places are searched too."""
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(each)) for each in (chosen, *OLLAMA_STORES) if each]  # noqa: PTH111


def _ollama_manifests(parts: re.Match[str]) -> dict[str, Path]:
    """For each tag of the model that has been pulled, in lower case, since Ollama ignores case."""
    manifests: dict[str, Path] = {}
    for store in _ollama_stores():
        with suppress(OSError, KeyError):
            folder = store / "manifests"
            for name in (parts["host"] or "registry.ollama.ai", parts["owner"] or "library", parts["model"]):
                folder = _by_name(folder)[name.lower()]
            manifests = _by_name(folder) | manifests
    return manifests


def _by_name(folder: Path) -> dict[str, Path]:
    return {each.name.lower(): each for each in sorted(folder.iterdir()) if not each.name.startswith(".")}


def _not_in_ollama(name: str) -> str:
    for store in _ollama_stores():
        try:
            next(store.joinpath("manifests").iterdir(), None)
        except PermissionError:
            return f"{name} may be in {store}, which you may not read. Join the group ollama, or set OLLAMA_MODELS."
        except OSError:
            continue
    return f"Ollama has no {name} on this machine. Run: ollama pull {name} (or set OLLAMA_MODELS to its store)"


def _in_ollama(name: str, manifest: Path) -> Located:
    try:
        listed = json.loads(manifest.read_bytes())
        layers = {each["mediaType"].removeprefix(_OLLAMA_LAYER): each for each in listed["layers"] or ()}
        blobs = {
            kind: manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
            for kind, layer in (layers | {"config": listed.get("config", {})}).items()
            if (digest := re.fullmatch("sha256[:-]([0-9a-fA-F]{64})", layer.get("digest", "")))
        }
        # A renderer is a template in Ollama's own code. With neither, Ollama passes the prompt on as it is.
        template = blobs["template"].read_text(errors="replace") if "template" in blobs else ""
        has_renderer = "config" in blobs and bool(json.loads(blobs["config"].read_bytes()).get("renderer"))
        if "model" in blobs:
            blobs["model"].stat()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"Ollama's {name} is incomplete or unreadable ({error}). Run: ollama pull {name}") from error
    if "model" not in blobs:
        raise ModelError(f"Ollama keeps no GGUF of {name}: it runs in the cloud or in MLX. Pull another of its tags.")
    if "adapter" in blobs:
        raise ModelError(f"Ollama's {name} has an adapter, which kvpack cannot apply. Merge it into the model's GGUF.")
    has_template = has_renderer or "".join(template.split()) not in ("", "{{.Prompt}}")
    return Located(name, (blobs["model"],), has_ollama_template=has_template)


# The hub


def _downloaded(repository: str, tag: str, revision: str | None) -> Located | None:
    """llama.cpp keeps its downloads in the hub's cache, or in one of the same layout."""
    for cache in dict.fromkeys((None, os.environ.get("LLAMA_CACHE"))):
        for folder in hub_snapshots(repository, revision, cache):
            chosen = _choose(sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")), tag)
            if chosen and all(map(os.path.isfile, paths := tuple(folder / file for file in _all_parts(chosen[1])))):
                return Located(f"{repository}:{chosen[0]}", paths, folder.name)
    return None


def _on_hub(repository: str, tag: str, revision: str | None) -> Located:
    from huggingface_hub import HfApi

    with hub_errors(f"{repository}:{tag}" if tag else repository):
        info = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=30)
    sizes = {each.rfilename: each.size or 0 for each in info.siblings or () if each.rfilename.endswith(".gguf")}
    if (chosen := _choose(sorted(sizes), tag)) is None:
        offered = f"Its GGUF files are {some_of(sizes, 30)}." if sizes else "Name a repository of GGUF files."
        raise ModelError(f"{repository} has no GGUF of a model{tag and f' for the tag {tag}'}. {offered}")
    files = tuple((file, sizes.get(file, 0)) for file in _all_parts(chosen[1]))
    return Located(f"{repository}:{chosen[0]}", revision=info.sha, on_hub=files)


def _choose(files: Iterable[str], tag: str) -> tuple[str, str] | None:
    """A tag, and the first file that has it as a whole word."""
    models = [file for file in files if not any(word in Path(file).name for word in _NO_MODEL)]
    for each in [tag] if tag else [*_USUAL_TAGS, *(Path(file).stem for file in models[:1])]:
        for file in models:
            if re.search(rf"(^|[-./]){re.escape(each)}[.-]", file, re.IGNORECASE):
                return each, file
    return None


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    repository = name.partition(":")[0]
    try:
        yield
    except GatedRepoError as error:
        raise ModelError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{repository}, then run: hf auth login"
        ) from error
    except RevisionNotFoundError as error:
        raise ModelError(f"{repository} has no such revision. Name one of its branches, tags or commits.") from error
    except ModelError:
        raise
    except Exception as error:  # Which HTTP library raises depends on the version of huggingface_hub.
        cause = cause_of(error)
        raise ModelError(
            f"Cannot get {name} from the Hugging Face hub: {cause}. Check the name, your connection and the free disk; "
            f"for a private model, run: hf auth login. If it is one of Ollama's, run: ollama pull {name}"
        ) from error
