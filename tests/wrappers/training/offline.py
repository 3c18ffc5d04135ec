"""Reading back what the W&B client wrote offline."""

import json
import struct
from pathlib import Path

import wandb
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32 * 1024, 7


def read_records(path):
    """The file is blocks of chunks, each after a checksum, a length and a type. Types 1 and 4 end a record."""
    data, at, pending = path.read_bytes(), HEADER, b""
    while at < len(data):
        if -at % BLOCK < HEADER:
            at += -at % BLOCK
        length, kind = struct.unpack_from("<4xHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Sent:
    """Every offline run in the current folder, in the order in which they started."""

    def __init__(self):
        wandb.teardown()
        self.pieces = [list(read_records(path)) for path in Path("wandb").glob("offline-run-*/*.wandb")]
        self.pieces.sort(
            key=lambda piece: min(each.run.start_time.ToNanoseconds() for each in piece if each.run.run_id)
        )
        rows = [{k: v for k, v in values(row.item).items() if not k.startswith("_")} for row in self("history")]
        self.metrics = [row for row in rows if "seconds" in row]
        self.videos = [row for row in rows if "videos.path" in row]
        self.summary = values(item for record in self("summary") for item in record.update)

    def __call__(self, kind):
        return [getattr(record, kind) for piece in self.pieces for record in piece if record.HasField(kind)]

    def artifacts(self, kind):
        """The files in each artifact of this type, by name."""
        manifests = [each.manifest.contents for each in self("artifact") if each.type == kind]
        return [{file.path: Path(file.local_path).read_bytes() for file in files} for files in manifests]
