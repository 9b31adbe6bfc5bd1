"""The text with which a script builds and runs a model on each target, as its users would."""

from __future__ import annotations

from numgap.reproducer.draft import Draft
from numgap.reproducer.setup import Setup
from numgap.results.comparison import StageName
from numgap.targets.base import StockCode, Target

_COREML = """\
def lower(exported):
    import coremltools as ct
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner
    from executorch.exir import to_edge_transform_and_lower

    specs = CoreMLBackend.generate_compile_specs(
{options}
    )
    partitioner = CoreMLPartitioner(compile_specs=specs)
    return to_edge_transform_and_lower(exported, partitioner=[partitioner])"""
_UNITS = {"all": "ALL", "cpu": "CPU_ONLY", "cpu-gpu": "CPU_AND_GPU", "cpu-ne": "CPU_AND_NE"}

QUANTIZE = """\
def quantize(model, calls):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

{remember}    prepared = prepare_pt2e(export(model, calls).module(), {quantizer}())
    for inputs in calls:
        prepared(*inputs)
{restore}    return convert_pt2e(prepared{options})"""
QUANTIZE_INT4 = '''\
def quantize(model, calls):
    """As torchao's Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig as Config
    from torchao.quantization import PerGroup, quantize_

    module = export(model, calls).module()
    linear = torch.ops.aten.linear.default
    for node in module.graph.find_nodes(op="call_function", target=linear):
        weight = node.args[1]
        if weight.op != "get_attr" or weight.meta["val"].shape[1] % 32:
            continue
        layer = nn.Linear(1, 1, bias=False)
        layer.weight = nn.Parameter(module.state_dict()[weight.target])
        quantize_(layer, Config(torch.int4, PerGroup(32)))
        module.register_parameter(f"{node.name}_int4", layer.weight)
        with module.graph.inserting_before(node):
            node.update_arg(1, module.graph.get_attr(f"{node.name}_int4"))
        node.target = nn.functional.linear
    module.recompile()
    return module'''
REMEMBER = "    initial = {name: buffer.clone() for name, buffer in model.named_buffers()}\n"
RESTORE = "    prepared.load_state_dict(initial, strict=False)\n"

EXECUTORCH = """\
def run_target(model, calls):
{kernels}    from executorch.runtime import Runtime

{lowering}
{refusal}    method = Runtime.get().load_program(data).load_method("forward")
    return [copies(method.execute(inputs)) for inputs in calls]"""
QUANTIZED_KERNELS = "    import executorch.kernels.quantized  # noqa: F401\n"
STOCK_LOWERING = "    data = lower(export(model, calls)).to_executorch().buffer"
OWN_LOWERING = """\
    program = {lower}(export(model, calls))
    if hasattr(program, "to_executorch"):
        program = program.to_executorch()
    data = bytes(getattr(program, "buffer", program))"""
NEEDS_MACOS = "Core ML runs only on macOS"
MACOS_ONLY = f"""\
    if sys.platform != "darwin":
        raise RuntimeError("{NEEDS_MACOS}")
"""

ONNXRUNTIME = """\
def run_target(model, calls):
    import onnxruntime

    program = torch.onnx.export(export(model, calls), verbose=False)
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    names = [value.name for value in session.get_inputs()]
    feeds = [{n: x.numpy() for n, x in zip(names, c, strict=True)} for c in calls]
    return [copies(session.run(None, feed)) for feed in feeds]"""

CLOSED = """\
def run_target(model, calls):
    target = {kind}()
    with tempfile.TemporaryDirectory() as folder:
        target.compile(export(model, calls), Path(folder))
        results = target.execute(Path(folder), [list(inputs) for inputs in calls])
        return [copies(tree_leaves(outputs)) for outputs in results]"""


def stock_code(target: Target) -> StockCode | None:
    """A user's subclass may build in any other way."""
    return target.stock_code if type(target).__module__.startswith("numgap.targets.") else None


def stock_name(target: Target) -> str | None:
    return target.name if stock_code(target) else None


def coreml_lowering(draft: Draft, setup: Setup, stage: StageName, units: str | None = None) -> str:
    """Returns the lowering's source.

    It uses float32 for a fault before the device, which float16's rounding could hide.
    """
    is_early = stage != "target" and not (setup.scheme or draft.has_state)
    options = [f"compute_precision=ct.precision.{'FLOAT32' if is_early else 'FLOAT16'}"]
    options += [f"compute_unit=ct.ComputeUnit.{_UNITS[units]}"] if units else []
    # The converter takes state from iOS 18 on, and quantized activations from iOS 17.
    if draft.has_state or draft.calls_into("torchao"):
        options.append("minimum_deployment_target=ct.target.iOS18")
    elif setup.scheme or draft.calls_into("quantized_decomposed"):
        options.append("minimum_deployment_target=ct.target.iOS17")
    return _COREML.format(options="\n".join(f"        {option}," for option in options))


def module_runner(name: str, title: str, *, autocast: bool, device: str | None) -> str:
    """Returns the source of `run_target` for a target that runs the module itself."""
    lines = ["def run_target(model, calls):"]
    if device not in (None, "cpu"):
        lines.append(f'    model.to("{device}")')
        lines.append(f'    calls = tree_map_only(torch.Tensor, lambda x: x.to("{device}"), calls)')
    if name == "inductor":
        return "\n".join([*lines, "    return run_eager(torch.compile(model), calls)"])
    dtype = f"torch.{title}"
    if autocast:
        lines.append(f'    with torch.autocast("{(device or "cpu").partition(":")[0]}", {dtype}):')
        return "\n".join([*lines, "        return run_eager(model, calls)"])
    lines += [
        "    def cast(x):",
        f"        return x.to({dtype}) if x.is_floating_point() else x",
        "",
        f"    return run_eager(model.to({dtype}), tree_map_only(torch.Tensor, cast, calls))",
    ]
    return "\n".join(lines)
