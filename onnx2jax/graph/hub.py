"""Files on the Hugging Face Hub, named `hf://org/repo[@revision]/path`."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from onnx2jax.errors import LoadError

SCHEME = "hf://"


@dataclass(frozen=True)
class HubFile:
    repo: str
    path: PurePosixPath
    revision: str | None

    @classmethod
    def parse(cls, url: str) -> "HubFile":
        parts = url.removeprefix(SCHEME).split("/", 2)
        if len(parts) < 3 or not all(parts):
            raise LoadError(
                f"{url!r} does not name a file. Write hf://org/repo/file, as in "
                "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx."
            )
        repo, _, revision = parts[1].partition("@")
        return cls(f"{parts[0]}/{repo}", PurePosixPath(parts[2]), unquote(revision) or None)

    def sibling(self, location: str) -> "HubFile":
        return replace(self, path=self.path.parent / location)

    def download(self) -> Path:
        """The file in huggingface_hub's cache."""
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise LoadError(
                "loading from hf:// needs huggingface_hub. Run `pip install huggingface_hub`."
            ) from error
        try:
            return Path(hf_hub_download(self.repo, str(self.path), revision=self.revision))
        except Exception as error:  # the client's failures share no base class
            raise LoadError(
                f"cannot download {str(self.path)!r} from {self.repo!r}. Check the name, the "
                f"network and, for a private model, your login. The hub client says: {error}"
            ) from error


def blob_folders(file: Path) -> list[Path]:
    """If the file is in the hub's cache, where its links lead: the repo's blobs, or shared ones."""
    repos = (x.parent for x in file.parent.resolve().parents if x.name == "snapshots")
    return [x / "blobs" for repo in repos if "--" in repo.name for x in (repo, repo.parent)]


def local_path(name: str) -> Path:
    """A path, or where the file that an hf:// name stands for lies in the cache."""
    return HubFile.parse(name).download() if name.startswith(SCHEME) else Path(name).expanduser()
