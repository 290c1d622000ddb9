"""Compiles and configures shim.c, and simulates power cuts from its journal."""

import random
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

CONFIG_LAYOUT = struct.Struct("4q")
ENTRY_HEADER_LAYOUT = struct.Struct("4q")
WRITE, TRUNCATE, SYNC, FAILED_SYNC, UNLINK = range(5)
FILE_SUFFIXES = ("", "-wal", "-journal")

# The operation, the offset and the data.
Change = tuple[int, int, bytes]


class Shim:
    """`env` preloads the shim into a process. Changes to `database_path`, which must not exist yet, are journaled."""

    def __init__(self, directory: Path, database_path: Path | None = None) -> None:
        library_path = directory / "shim.so"
        self.config_path = directory / "config"
        self.journal_path = directory / "journal"
        source_path = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", library_path, source_path], check=True
        )
        self.config_path.write_bytes(bytes(CONFIG_LAYOUT.size))
        self.journal_path.touch()
        self.database_path = database_path
        self.durable_contents = [bytearray() for _ in FILE_SUFFIXES]
        self.env = {"LD_PRELOAD": str(library_path), "SHIM_CONFIG": str(self.config_path)}
        if database_path:
            self.env |= {"SHIM_DATABASE": str(database_path), "SHIM_JOURNAL": str(self.journal_path)}

    def configure(
        self, clock_offset_seconds: int = 0, write_errno: int = 0, sync_errno: int = 0, skip_syncs: bool = False
    ) -> None:
        # Overwritten without truncation, because running processes have the file memory-mapped.
        with self.config_path.open("r+b") as config_file:
            config_file.write(CONFIG_LAYOUT.pack(clock_offset_seconds, write_errno, sync_errno, skip_syncs))

    def cut_power(self, rng: random.Random, survival_probability: float) -> int:
        """Rewrites the files with the synced changes, plus each unsynced change with `survival_probability`.

        Returns the number of discarded changes. The process must have exited.
        """
        unsynced_changes: list[list[Change]] = [[] for _ in FILE_SUFFIXES]
        for file_index, change in self._read_journal_entries():
            operation = change[0]
            if operation in (WRITE, TRUNCATE):
                unsynced_changes[file_index].append(change)
                continue
            if operation == SYNC:
                _apply_changes(self.durable_contents[file_index], unsynced_changes[file_index])
            elif operation == UNLINK:
                self.durable_contents[file_index].clear()
            # Linux marks pages clean after a failed sync, so no later sync writes them.
            unsynced_changes[file_index] = []
        discarded_count = 0
        for suffix, durable_content, changes in zip(
            FILE_SUFFIXES, self.durable_contents, unsynced_changes, strict=True
        ):
            surviving_changes = [change for change in changes if rng.random() < survival_probability]
            discarded_count += len(changes) - len(surviving_changes)
            _apply_changes(durable_content, surviving_changes)
            path = Path(f"{self.database_path}{suffix}")
            if path.exists():
                path.write_bytes(durable_content)
        Path(f"{self.database_path}-shm").unlink(missing_ok=True)
        self.journal_path.write_bytes(b"")
        return discarded_count

    def iter_crash_states(self) -> Iterator[dict[str, bytes]]:
        """Yields, for each journaled operation, the file contents by suffix that a kill directly after it leaves."""
        files = [bytearray() for _ in FILE_SUFFIXES]
        for file_index, change in self._read_journal_entries():
            if change[0] in (WRITE, TRUNCATE):
                _apply_changes(files[file_index], [change])
            elif change[0] == UNLINK:
                files[file_index].clear()
            yield {suffix: bytes(contents) for suffix, contents in zip(FILE_SUFFIXES, files, strict=True) if contents}

    def _read_journal_entries(self) -> Iterator[tuple[int, Change]]:
        with self.journal_path.open("rb") as journal:
            # The kill may have truncated the last entry.
            while len(header := journal.read(ENTRY_HEADER_LAYOUT.size)) == ENTRY_HEADER_LAYOUT.size:
                operation, file_index, offset, length = ENTRY_HEADER_LAYOUT.unpack(header)
                yield file_index, (operation, offset, journal.read(length))


def _apply_changes(durable_content: bytearray, changes: list[Change]) -> None:
    for operation, offset, data in changes:
        durable_content.extend(bytes(max(0, offset - len(durable_content))))
        durable_content[offset : offset + len(data) if operation == WRITE else None] = data
