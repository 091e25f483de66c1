"""Files on the Hugging Face Hub, named by `hf://org/repo[@revision]/path` or a web address."""

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from types import ModuleType
from urllib.parse import unquote

from onnx2jax.errors import LoadError

# huggingface_hub parses these only from 1.18 on, and Optimum needs a version before 1.0.
_SITE = r"(?i:https?://(?:www\.)?(?:huggingface|hf)\.co/)"
_REPO = r"(?!buckets/)(?:(?P<kind>model|dataset|space|kernel)s/)?+(?P<repo>[^/@]+/[^/@]+)"
_REVISION = r"(?P<revision>(?>refs/(?:pr|convert)/[^/]+|[^/]+))"
_ADDRESS = re.compile(f"hf://|{_SITE}")
_NAMED = re.compile(f"hf://{_REPO}(?:@{_REVISION})?/(?P<path>[^/].*)")
_PAGE = re.compile(
    f"{_SITE}{_REPO}/(?:blame|blob|raw|resolve|tree)/{_REVISION}/(?P<path>[^/?#][^?#]*)(?:[?#].*)?"
)


def is_address(name: str) -> bool:
    return bool(_ADDRESS.match(name))


@dataclass(frozen=True)
class HubFile:
    kind: str
    repo: str
    path: PurePosixPath
    revision: str | None

    @classmethod
    def parse(cls, address: str) -> "HubFile":
        found = _NAMED.fullmatch(address) or _PAGE.fullmatch(address)
        if not found:
            raise LoadError(
                f"{address!r} does not name a file in a repository. Write hf://org/repo/file, as "
                "in hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx, or paste the address of the "
                "file's page."
            )
        path = unquote(found["path"]) if found.re is _PAGE else found["path"]
        revision = found["revision"] and unquote(found["revision"])
        return cls(found["kind"] or "model", found["repo"], PurePosixPath(path), revision)

    def sibling(self, location: str) -> "HubFile":
        return replace(self, path=self.path.parent / posixpath.normpath(location))

    def download(self) -> Path:
        """The file in huggingface_hub's cache."""
        download = _client().hf_hub_download
        kind = {} if self.kind == "model" else {"repo_type": self.kind}
        try:
            return Path(download(self.repo, str(self.path), revision=self.revision, **kind))
        except Exception as error:  # the client's failures share no base class
            raise LoadError(
                f"cannot download {str(self.path)!r} from {self.repo!r}. Check the name, the "
                f"network and, for a private model, your login. The hub client says: {error}"
            ) from error

    def download_if_present(self) -> Path | None:
        """None only if the hub says, or has said before, that the repository has no such file."""
        client = _client()
        try:
            return self.download()
        except LoadError as error:
            if isinstance(error.__cause__, client.errors.LocalEntryNotFoundError):  # no answer
                place = {"revision": self.revision, "repo_type": self.kind}
                noted = client.try_to_load_from_cache(self.repo, str(self.path), **place)
                if noted is not None and not isinstance(noted, str):
                    return None
            elif isinstance(error.__cause__, client.errors.EntryNotFoundError):
                return None
            raise


def _client() -> ModuleType:
    try:
        import huggingface_hub
        import huggingface_hub.errors
    except ImportError as error:
        raise LoadError(
            "loading from hf:// needs huggingface_hub. Run `pip install huggingface_hub`."
        ) from error
    return huggingface_hub


def blob_folders(file: Path) -> list[Path]:
    """If the file is in the hub's cache, where its links lead: the repo's blobs, or shared ones."""
    repos = (x.parent for x in file.parent.resolve().parents if x.name == "snapshots")
    return [x / "blobs" for repo in repos if "--" in repo.name for x in (repo, repo.parent)]


def local_path(name: str) -> Path:
    """A path, or where the file that an hf:// name stands for lies in the cache."""
    return HubFile.parse(name).download() if is_address(name) else Path(name).expanduser()
