"""Naming a saved model's data file, and removing those that no model needs any more."""

import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from onnx2jax.errors import LoadError
from onnx2jax.reading import formats, protos, text_forms, wire
from onnx2jax.support import files

# It ends each data file, which tells one that an interrupted save left from a stranger's.
_MARK = b"\0saved by onnx2jax"
_HEAD = 4096


@dataclass(frozen=True)
class DataFiles:
    """The data files that are named after one model."""

    model: Path
    #: Those of the model that is being replaced, and our own. No writer will name them later.
    settled: set[Path]
    #: Those that a first save finds. Their model may only have been moved away for now.
    spared: set[Path]

    @contextmanager
    def new_data(self, write: Callable[[BinaryIO], object]) -> Iterator[str]:
        """The name of a new data file. Other saves spare it until the block ends."""
        with files.drafting(self.model, self._access()) as draft:
            write(draft.file)
            draft.file.write(_MARK)
            path = next(filter(draft.publish_if_free, self._unused_names()))
            self.settled.add(path)
            yield path.name

    def remove_outdated(self) -> None:
        # Writers are asked first: one that has finished has by then put its model in the folder.
        outdated = {
            path
            for path in self.own() - self.spared
            if path in self.settled or (_is_marked(path) and not files.has_writer(path))
        }
        for other in (self.model, *files.listed(self.model.parent)):
            if not outdated:
                return
            try:
                outdated -= _data_files_of(other)
            except OSError:  # it may be a copy of a model, unless it is older than the data
                outdated = {path for path in outdated if _changed(other) < _changed(path)}
        for path in outdated:
            with suppress(OSError):
                path.unlink()

    def own(self) -> set[Path]:
        pattern = re.compile(rf"{re.escape(self.model.name)}(\.\d+|\.[0-9a-f]{{12}})?\.data")
        found = files.listed(self.model.parent, "*.data")
        return {x for x in found if pattern.fullmatch(x.name) and not os.path.islink(x)}

    def _unused_names(self) -> Iterator[Path]:
        """Copies of a model may name its data for ever, so only a first save gets a plain name."""
        named: set[Path] = set()
        if not os.path.lexists(self.model):
            for other in files.listed(self.model.parent):
                with suppress(OSError):
                    named |= _data_files_of(other)
        for number in itertools.count():
            tag = f".{number}" if number else ""
            if os.path.lexists(self.model):
                tag = f".{secrets.token_hex(6)}"
            if (path := self.model.with_name(f"{self.model.name}{tag}.data")) not in named:
                yield path

    def _access(self) -> files.Access | None:
        """That of the replaced model, or of its data if fewer could read that."""
        access = files.Access.of(self.model)
        for old in filter(None, map(files.Access.of, self.settled)):
            if access and access.mode & ~old.mode & 0o044:
                access = old._replace(mode=old.mode & access.mode)
        return access


@contextmanager
def tidying(model: Path) -> Iterator[DataFiles]:
    """Around a save: first make room, and whatever happens then leave no data without a model."""
    folder = DataFiles(Path(os.path.realpath(model.parent), model.name), set(), set())
    idle = {path for path in folder.own() if _is_marked(path) and not files.has_writer(path)}
    if not os.path.lexists(model):
        folder.spared.update(idle)
    with suppress(OSError):
        if not os.path.islink(model):  # the file that it leads to stays, and needs its data
            folder.settled.update(folder.own() & _data_files_of(folder.model))
    folder.remove_outdated()
    try:
        yield folder
    finally:
        folder.remove_outdated()


def _is_marked(path: Path) -> bool:
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            file.seek(-len(_MARK), os.SEEK_END)
            return file.read() == _MARK
    return False


def _changed(path: Path) -> int:
    try:
        return path.stat().st_ctime_ns
    except OSError:
        return 0


def _data_files_of(path: Path) -> set[Path]:
    """The data files of the model at `path`, which may be any file under any name."""
    if not os.path.isfile(path):
        return set()
    locations = set()
    # Whatever stops the reading, the names found up to there count.
    with path.open("rb") as file, suppress(LoadError, LookupError, ValueError):
        for location in _locations(file):
            locations.add(location)
    return {Path(os.path.realpath(path.parent / x)) for x in locations if "\0" not in x}


def _locations(file: BinaryIO) -> Iterator[str]:
    if (size := os.fstat(file.fileno()).st_size) > formats.MOST_BYTES:
        return
    head = file.read(_HEAD)
    file.seek(0)
    encoding = json.detect_encoding(head)
    if head.startswith((b"\x08", b"\x12", b"\x3a", b"\x42")):  # version, producer, graph or opset
        yield from map(os.fsdecode, wire.locations(wire.skipping_weights(file, size)))
    elif text_forms.of_content(head.decode(encoding, "replace")):
        data = file.read()
        if re.search("location.{0,1000}?data", data.decode(encoding), re.DOTALL):
            for tensor in protos.tensors(formats.parse(data, "")):
                yield from (x.value for x in tensor.external_data if x.key == "location")
