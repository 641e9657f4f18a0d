"""The probe's child process: it may crash or hang, and prints one answer a line as it goes.

python -m edgeq.device.examine BACKEND [QUESTION...]
"""

import json
import sys
from importlib.metadata import version
from typing import Any

from edgeq.device.backends import backend_named
from edgeq.device.known_answers import RECIPES, add_question
from edgeq.errors import EdgeqError
from edgeq.model.builder import GraphBuilder
from edgeq.model.schema import OPERATORS
from edgeq.model.writer import write_model, write_operator_code
from edgeq.preflight.versions import MAX_VERSION, encode_versions
from edgeq.runtime import vendor


def answer(backend: str, question: str) -> Any:
    """A question is "runtime", "versions", or features joined by commas."""
    if question == "runtime":
        vendor.interpreter_module()
        name = str(vendor.package()).replace("_", "-")
        return f"{name} {version(name)}"
    if question == "versions":
        return encode_versions(_newest_version(OPERATORS[code]) for code in range(len(OPERATORS)))
    builder = GraphBuilder()
    questions = [add_question(builder, RECIPES[feature]) for feature in question.split(",")]
    graph = builder.graph(*(q.output for q in questions))
    try:
        runner = backend_named(backend).open(write_model(graph))
        results = runner.run(*(q.sample for q in questions))
    except EdgeqError as error:
        print(error, file=sys.stderr)
        return False
    return all(q.is_answered_by(result) for q, result in zip(questions, results, strict=True))


def _newest_version(code: str) -> int:
    newest = 0
    for candidate in range(1, MAX_VERSION + 1):
        try:
            vendor.interpreter_module().Interpreter(
                model_content=write_operator_code(code, candidate)
            )
        except ValueError as error:
            # Operators are looked up first; only then does the runtime miss the subgraph.
            if "subgraph" in str(error):
                newest = candidate
            elif candidate > 1:  # one operator starts at version 2
                break
    return newest


if __name__ == "__main__":
    for asked in sys.argv[2:]:
        print(json.dumps(answer(sys.argv[1], asked)), flush=True)
