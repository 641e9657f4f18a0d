"""`edgeq inspect`."""

from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from edgeq.api import check, read_file
from edgeq.cli._findings import echo_backends, echo_finding
from edgeq.cli._model_options import FILE, device_option, json_option
from edgeq.files import size_text
from edgeq.model.cost import activation_bytes, macs, weight_bytes
from edgeq.model.describe import describe
from edgeq.model.graph import Graph, Operator, Tensor
from edgeq.model.metadata import read_metadata
from edgeq.model.notation import type_text
from edgeq.model.reader import read_model
from edgeq.tables import print_unwrapped
from edgeq.tasks.usage import Given, Usage, usage_of_graph

_BAR = 8  # characters for the costliest layer


@click.command()
@click.argument("model", type=FILE)
@device_option
@json_option
def command(model: Path, device: str | None, as_json: bool) -> None:
    """Show MODEL's interface, layers and cost, and which backends can run it.

    Types are in MLIR's notation. --json gives the whole graph, with every scale.
    """
    data = read_file(model)
    graph, metadata, report = read_model(data), read_metadata(data), check(data, device)
    usage = usage_of_graph(data, graph, Given())
    if as_json:
        task = {"task": usage.task.name, "task_parameters": usage.task.spec}
        whole = {"bytes": len(data), **task, "check": report.to_json(), "metadata": metadata}
        click.echo(msgspec.json.format(msgspec.json.encode(whole | describe(graph))))
        return
    for number, subgraph in enumerate(graph.subgraphs):
        click.secho(f"Layers of subgraph {number}" if number else "Layers", bold=True)
        _echo_layers(subgraph.operators)
        click.echo()
    click.secho(f"{model.name}, {size_text(len(data))}", bold=True)
    print_unwrapped(_summary(graph, usage))
    heading = (
        f"Backends on {device or 'this device'}" if report.backends else "No device can run it"
    )
    click.secho(f"\n{heading}", bold=True)
    echo_backends(report)
    for finding in report.model:
        echo_finding(finding)


def _echo_layers(operators: Sequence[Operator]) -> None:
    most = max(map(macs, operators), default=0)
    rows = [["#", "operator", "MACs", "", "shape", "type"]]
    for op in operators:
        cost = macs(op)
        activation = op.options.get("fused_activation_function", "NONE")
        name = op.code if activation == "NONE" else f"{op.code} +{activation}"
        bar = "#" * round(_BAR * cost / most) if cost else ""
        cells = [str(op.index), name, f"{cost:,}" if cost else "", bar]
        for tensor in op.outputs:
            rows.append([*cells, *_typed(tensor)])
            cells = [""] * len(cells)
        if cost and (weights := op.inputs[1]):
            rows.append(["", "  weights", "", "", *_typed(weights)])
    print_unwrapped(rows, right=(0, 2))


def _summary(graph: Graph, usage: Usage) -> list[list[str]]:
    ends = (("input", graph.main.inputs), ("output", graph.main.outputs))
    rows = [[end, "{} {}  {}".format(*_typed(t), t.name)] for end, tensors in ends for t in tensors]
    rows.append(["task", str(usage.task)])
    if usage.normalisation:
        rows.append(["normalisation", str(usage.normalisation)])
    if usage.labels:
        rows.append(["labels", f"{len(usage.labels):,}, in the file"])
    return [
        *rows,
        ["MACs", f"{sum(map(macs, graph.operators)):,}"],
        ["weights", size_text(weight_bytes(graph))],
        ["activations", f"{size_text(activation_bytes(graph))} at their peak"],
    ]


def _typed(tensor: Tensor) -> list[str]:
    sizes = ("?" if size == -1 else str(size) for size in tensor.signature or tensor.shape)
    return ["x".join(sizes) or "scalar", type_text(tensor, most=1)]
