"""Writes ETDumps by ExecuTorch's own schema, for events that no runtime here can log."""

import math

from numgap.formats.executorch.schemas import installed_schema
from numgap.formats.flatbuffers import flatbuffer
from numgap.formats.flatbuffers.flatbuffer import new


def schema():
    return installed_schema("devtools/etdump/etdump_schema_flatcc.fbs")


def _identifier(identifier):
    if identifier is None:
        return {}
    return {f"delegate_debug_id_{'int' if isinstance(identifier, int) else 'str'}": identifier}


def timed(name, start, end, instruction=0, identifier=None, metadata=None):
    event = new(
        name=name,
        chain_index=-1 if "::" in (name or "") else 0,
        instruction_id=instruction,
        start_time=start,
        end_time=end,
        delegate_debug_metadata=metadata,
        **_identifier(identifier),
    )
    return new(profile_event=event)


def logged(value, instruction=0, identifier=None):
    return new(
        debug_event=new(instruction_id=instruction, debug_entry=value, **_identifier(identifier))
    )


def tensor(shape, offset, scalar_type="FLOAT", is_output=False):
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    layout = new(scalar_type=scalar_type, sizes=list(shape), strides=strides, offset=offset)
    return new(val="Tensor", tensor=layout, output=new(bool_val=is_output))


def dump(*runs):
    root = new(run_data=[new(name="Execute", events=list(events)) for events in runs])
    data = flatbuffer.write(schema(), root)
    return len(data).to_bytes(4, "little") + data
