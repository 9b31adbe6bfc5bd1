"""Fuzzes one reader with atheris, starting from files that the real runtime wrote.

    python benchmarks/fuzz_readers.py FOLDER seeds
    python benchmarks/fuzz_readers.py FOLDER etdump|etrecord|entry|pte -max_total_time=300

Any error but InputError is a finding. `entry` changes the JSON inside a record.
"""

import io
import json
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["numgap"]):
    import numgap
    from numgap.api.inspect import inspect
    from numgap.compat.executorch import Inspector
    from numgap.formats.executorch.pte_method import read_instructions
    from numgap.formats.files import reading

FOLDER, READER = Path(sys.argv[1]), sys.argv[2]
ENTRIES = ("debug_handle_map", "delegate_map", "edge_dialect_exported_program/forward")


def write_seeds():
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from recordings import branching, net

    for reader in ("etdump", "etrecord", "entry", "pte"):
        (FOLDER / reader).mkdir(parents=True, exist_ok=True)
    for number, files in enumerate((net("xnnpack"), net("portable"), branching())):
        for reader in ("etdump", "etrecord", "pte"):
            shutil.copy(getattr(files, reader), FOLDER / reader / str(number))
    for name in ("etdump", "etrecord", "buffer"):
        shutil.copy(getattr(net("xnnpack"), name), FOLDER / f"whole.{name}")
    with zipfile.ZipFile(FOLDER / "whole.etrecord") as archive:
        for number, entry in enumerate(ENTRIES):
            (FOLDER / "entry" / str(number)).write_bytes(bytes([number]) + archive.read(entry))


def with_entry(data):
    changed, result = ENTRIES[data[0] % len(ENTRIES)], io.BytesIO()
    with zipfile.ZipFile(FOLDER / "whole.etrecord") as old, zipfile.ZipFile(result, "w") as new:
        for name in ("ETRECORD_V0", *ENTRIES, f"{ENTRIES[-1]}_state_dict"):
            new.writestr(name, data[1:] if name == changed else old.read(name))
    return result.getvalue()


def read_all(etdump, etrecord, buffer):
    profile = inspect(etdump, etrecord)
    json.loads(profile.to_json())
    list(profile._spans())
    inspector = Inspector(etdump_data=etdump, etrecord=etrecord, debug_buffer_path=buffer)
    inspector.find_total_for_module("blocks")
    for event in (event for block in inspector.event_blocks for event in block.events):
        event.asdict()


def attempt(data):
    record, buffer = FOLDER / "whole.etrecord", FOLDER / "whole.buffer"
    try:
        if READER == "pte":
            with reading("data", "a .pte program"):
                read_instructions(data)
        elif READER == "etdump":
            read_all(data, None, None)
            read_all(data, record, buffer)
        elif data:
            changed = FOLDER / f"changed.{READER}"
            changed.write_bytes(with_entry(data) if READER == "entry" else data)
            read_all((FOLDER / "whole.etdump").read_bytes(), changed, None)
    except numgap.InputError:
        pass


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if READER == "seeds":
        write_seeds()
    else:
        limits = ["-timeout=10", "-rss_limit_mb=3000", f"-artifact_prefix={FOLDER}/"]
        atheris.Setup([sys.argv[0], str(FOLDER / READER), *limits, *sys.argv[3:]], attempt)
        atheris.Fuzz()
