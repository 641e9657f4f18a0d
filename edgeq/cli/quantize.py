"""`edgeq quantize`: a float model and samples, or saved statistics, to a full-int8 model."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from edgeq.api import check, load_as, read_file
from edgeq.cli._model_options import FILE, device_option, json_option
from edgeq.cli._progress import progress_bar
from edgeq.cli._sample_options import OUTPUT, data_option, most_option, read_and_tell
from edgeq.cli._usage_options import usage_options
from edgeq.cli._verdicts import print_measures, say, verdict_json
from edgeq.errors import Finding, UsageError
from edgeq.files import size_text, write_atomically
from edgeq.model.reader import read_model
from edgeq.quality.gating.gate import gate
from edgeq.quality.gating.verdict import Limits, Verdict
from edgeq.quality.quantizing.calibration import calibrate, merge_files
from edgeq.quality.quantizing.quantize import as_float, left_in_float, quantize, require_quantizer
from edgeq.quality.quantizing.ranges import DEFAULT_PERCENTILE, METHODS, Method
from edgeq.quality.quantizing.statistics import save_statistics
from edgeq.samples.samples import Samples
from edgeq.tasks.usage import Given, usage_of_graph

# The two differ in type by design, and which is faster on this machine says little of a board.
_ACCURACY_ONLY = Limits(new_interface=True, max_slowdown=1e9, min_agreement=0.9)


@click.command()
@click.argument("model", type=FILE)
@click.argument("more_stats", type=FILE, nargs=-1, metavar="")
@data_option
@click.option(
    "--stats",
    type=FILE,
    multiple=True,
    metavar="FILE...",
    help="Calibrate from saved statistics. --data then only measures accuracy.",
)
@click.option("--save-stats", type=OUTPUT, help="Save the statistics. Without -o, do no more.")
@click.option("-o", "--output", type=OUTPUT, help="The int8 model. [default: MODEL_int8.tflite]")
@click.option(
    "--method",
    type=click.Choice(METHODS),
    help="How ranges are chosen. average is of each sample's minimum and maximum; mse is least "
    "squared error. [default: min-max]",
)
@click.option(
    "--percentile",
    type=click.FloatRange(90, 100),
    help=f"For that method, which it implies. [default: {DEFAULT_PERCENTILE}]",
)
@most_option
@usage_options
@device_option
@json_option
@click.pass_context
def command(
    ctx: click.Context,
    model: Path,
    more_stats: tuple[Path, ...],
    data: Path | None,
    stats: tuple[Path, ...],
    save_stats: Path | None,
    output: Path | None,
    method: Method | None,
    percentile: float | None,
    most: int,
    given: Given,
    device: str | None,
    as_json: bool,
) -> None:
    """Make a full-int8 model from a float or hybrid one, check it, and compare their accuracy.

    \b
    edgeq quantize float.tflite --data train.npz --mean 0 --std 255 -o int8.tflite
    edgeq quantize float.tflite --data site-a/ --mean 0 --std 255 --save-stats a.json
    edgeq quantize float.tflite --stats a.json b.json -o int8.tflite
    """
    if not (data or stats) or (more_stats and not stats):
        raise click.UsageError("Give one model, and either samples (--data) or --stats FILE...")
    if percentile and method not in (None, "percentile"):
        raise click.UsageError(f"--percentile has no meaning for --method {method}.")
    method = method or ("percentile" if percentile else "min-max")
    output = _output(model, output, save_stats, [data, ctx.params["labels"], *stats, *more_stats])
    original = read_file(model)
    source = as_float(original)
    usage = usage_of_graph(source, read_model(source), given)
    samples = read_and_tell(data, usage.task, usage.labels) if data else None
    if stats:
        statistics = merge_files([*stats, *more_stats], source)
    else:
        assert samples is not None
        with progress_bar("Calibrating") as progress:
            statistics = calibrate(source, samples, given, most, progress)
    if save_stats:
        save_statistics(statistics, save_stats)

    findings, verdict = list[Finding](), None
    if output:
        result = quantize(source, statistics, method, percentile or DEFAULT_PERCENTILE)
        report = check(result, device, mean=ctx.params["mean"], std=ctx.params["std"])
        report.require()
        findings = [*report.findings, *left_in_float(read_model(result))]
        write_atomically(output, result, mode=0o644)
        if samples is not None:
            verdict = _compare(original, result, samples, given)

    if as_json:
        summary = {
            "output": output and str(output),
            "statistics": save_stats and str(save_stats),
            "calibration_samples": statistics.samples,
            "method": method,
            "findings": list(map(asdict, findings)),
            "comparison": verdict and verdict_json(verdict),
        }
        click.echo(json.dumps(summary, indent=2))
    else:
        if save_stats:
            say(f"Wrote {save_stats}: statistics of {statistics.samples:,} samples.")
        if output:
            sizes = f"{size_text(len(original))} to {size_text(len(result))}"
            say(f"Wrote {output}: {sizes}, by {method} over {statistics.samples:,} samples.")
            _print_result(findings, verdict)
    ctx.exit(1 if verdict and verdict.outcome == "failed" else 0)


def _output(
    model: Path, output: Path | None, save_stats: Path | None, inputs: list[Path | None]
) -> Path | None:
    """Where the int8 model goes, if one is wanted. No input is ever written over."""
    if not (output or save_stats):
        output = Path(f"{model.stem}_int8.tflite")
        if output.exists():
            raise UsageError(f"{output} exists. Name the file to write with -o.")
    taken = {path.resolve() for path in (model, *inputs) if path}
    for path in filter(None, (output, save_stats)):
        if path.resolve() in taken:
            raise UsageError(f"{path} is already in use by this command. Write to another file.")
        taken.add(path.resolve())
    if output:
        require_quantizer()
    return output


def _compare(source: bytes, result: bytes, samples: Samples, given: Given) -> Verdict:
    old, new = load_as(source, given), load_as(result, given)
    if samples.names and not (new.labels or samples.ordered_names):
        samples = Samples(samples.inputs)  # class folders are fine for calibration without labels
    with old, new, progress_bar("Testing") as progress:
        return gate(new, samples, _ACCURACY_ONLY, baseline=old, progress=progress)


def _print_result(findings: list[Finding], verdict: Verdict | None) -> None:
    for finding in findings:
        say(f"{finding.severity}: {finding}")
    if verdict is None:
        say("It passes the check. Add --data to see its accuracy.")
        return
    say(f"It passes the check. On {verdict.samples:,} samples:")
    click.echo()
    shown = [m for m in verdict.measures if m.kind != "class" or m.outcome != "passed"]
    print_measures(shown, "int8", "float")
    if verdict.outcome == "failed":
        click.echo()
        advice = "`edgeq diff` finds the layer that hurts; another --method may spare it."
        say(f"the int8 model is clearly worse than the float one. {advice}", "failed")
