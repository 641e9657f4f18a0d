"""`edgeq diff`: which layer of a quantized model hurts."""

from dataclasses import replace
from pathlib import Path

import click
import msgspec
from rich.console import Console

from edgeq.api import read_file
from edgeq.cli._model_options import FILE, json_option
from edgeq.cli._progress import progress_bar
from edgeq.cli._sample_options import OUTPUT, data_option, most_option, read_and_tell
from edgeq.cli._usage_options import usage_options
from edgeq.cli._verdicts import say
from edgeq.files import write_atomically
from edgeq.model.graph import Graph
from edgeq.model.reader import read_model
from edgeq.ota.names import printable
from edgeq.quality.quantizing.diff import Comparison, compare, is_float
from edgeq.quality.quantizing.diff_page import HEADINGS, cells, conclusions, page
from edgeq.tables import table, text
from edgeq.tasks.usage import Given, Usage, usage_of_graph

_NARROW_COLUMNS = 6  # the ranges are left to the page, the JSON and wide terminals


@click.command()
@click.argument("reference", type=FILE)
@click.argument("model", type=FILE)
@data_option
@usage_options
@most_option
@click.option("--html", type=OUTPUT, help="Also write a page with plots to this file.")
@json_option
def command(
    reference: Path,
    model: Path,
    data: Path | None,
    given: Given,
    most: int,
    html: Path | None,
    as_json: bool,
) -> None:
    """Compare MODEL with REFERENCE, its float source or a better version, layer by layer.

    \b
    edgeq diff float.tflite int8.tflite --data test.npz --mean 0 --std 255 --html diff.html
    """
    if data is None:
        raise click.UsageError("Give samples with --data. They need no labels.")
    sides = [(path, *_read(path, given)) for path in (reference, model)]
    sides.sort(key=lambda side: not is_float(side[1]))  # a float model is always the reference
    (reference, known, theirs), (model, graph, ours) = sides
    either = theirs.normalisation or ours.normalisation
    theirs, ours = (replace(u, normalisation=u.normalisation or either) for u in (theirs, ours))
    samples = read_and_tell(data, ours.task, None)
    with progress_bar("Comparing") as progress:
        comparison = compare(known, graph, samples, (theirs, ours), most, progress)
    title = f"{model.name} against {reference.name}, on {comparison.samples:,} samples"
    if html:
        write_atomically(html, page(comparison, printable(title)).encode(), mode=0o644)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(comparison)).decode())
    else:
        say(title)
        _print(comparison)


def _read(path: Path, given: Given) -> tuple[Graph, Usage]:
    data = read_file(path)
    graph = read_model(data)
    return graph, usage_of_graph(data, graph, given)


def _print(comparison: Comparison) -> None:
    console = Console()
    wide = console.width >= 120
    columns = len(HEADINGS) if wide else _NARROW_COLUMNS
    rows = (
        [text(cell, "red" if layer.clips else "") for cell in cells(layer)[:columns]]
        for layer in comparison.layers
    )
    heads = [heading.replace(",", "") for heading in HEADINGS[:columns]]
    shown = table(heads, rows, right=range(1, columns))
    names = shown.columns[0]
    names.no_wrap, names.overflow = True, "ellipsis"
    names.max_width = max(console.width - (78 if wide else 44), 20)
    console.print("", shown, "")
    for line in conclusions(comparison):
        say(line)
