"""Devices that are not here: built-in profiles of common boards, and files saved by the probe."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

import msgspec

from edgeq.errors import UsageError
from edgeq.model.notation import FLOATS, parse_type
from edgeq.preflight.capabilities import (
    BACKENDS,
    DETECTION_OPERATOR,
    EDGETPU_OPERATOR,
    FORMAT,
    Backend,
    Capabilities,
    microcontroller,
)
from edgeq.preflight.versions import TFLITE_RUNTIME_2_14

MAX_BYTES = 2**20

_VENDOR_CUSTOM = (DETECTION_OPERATOR, "AudioSpectrogram", "Mfcc")
# MediaPipe's, which LiteRT's XNNPACK delegate takes over.
_XNNPACK_CUSTOM = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")
_LACKS_2_14 = (
    *("accumulator-overflow", "hybrid-int4-conv", "hybrid-per-channel-dense"),
    *("hybrid-per-channel-matmul", "int16-int4", "int16-int4-depthwise", "int8-uint8", "no-bias"),
    *("per-channel-lookup", "per-channel-matmul", "per-channel-uint8", "stray-axis", "uint8-int8"),
    "weight-zero-point",
)
# What a typical TFLite Micro image for vision and keyword models registers.
_MICRO_OPERATORS = (
    *("ADD", "AVERAGE_POOL_2D", "CONCATENATION", "CONV_2D", "DEPTHWISE_CONV_2D", "DEQUANTIZE"),
    *("FULLY_CONNECTED", "LOGISTIC", "MAX_POOL_2D", "MEAN", "MUL", "PAD", "QUANTIZE", "RELU"),
    *("RELU6", "RESHAPE", "SOFTMAX", "STRIDED_SLICE", "TANH"),
)


def own_backend(name: str, instruction_set: str | None) -> Backend:
    if instruction_set is None:
        return Backend(name, problem="it needs llvmlite, and 64-bit ARM or x86-64 with AVX2")
    return Backend(name, instruction_set, custom=(DETECTION_OPERATOR,))


def vendor_backend(runtime: str, versions: str, lacks: Iterable[str], machine: str) -> Backend:
    """What was probed, with what no tiny model can show."""
    litert = "litert" in runtime
    known = set() if litert else {"blockwise"}
    if machine.startswith(("arm", "aarch")):
        known.add("weight-minus-128")  # whether it wraps depends on the kernel that a shape gets
    custom = _VENDOR_CUSTOM + _XNNPACK_CUSTOM * litert
    return Backend(
        "tflite", runtime, versions, custom=custom, lacks=tuple(sorted({*lacks, *known}))
    )


_PI_RUNTIME = vendor_backend("tflite-runtime 2.14.0", TFLITE_RUNTIME_2_14, _LACKS_2_14, "aarch64")


def edgetpu_backend(tflite: Backend | None) -> Backend:
    """The delegate runs inside the vendor's runtime, which keeps the operators left to the CPU."""
    if tflite is None:
        return Backend("edgetpu", problem="there is no Edge TPU")
    if tflite.problem:  # the TPU's worker may run under another Python, which has a runtime
        tflite = _PI_RUNTIME
    return msgspec.structs.replace(
        tflite, name="edgetpu", custom=(*tflite.custom, EDGETPU_OPERATOR)
    )


def _board(megabytes: int, instruction_set: str, tpu: bool = False) -> Capabilities:
    """A 64-bit system with tflite-runtime 2.14, and the least memory that it is sold with."""
    native, numpy = own_backend("native", instruction_set), own_backend("numpy", "")
    backends = (edgetpu_backend(_PI_RUNTIME if tpu else None), native, _PI_RUNTIME, numpy)
    return Capabilities(format=FORMAT, machine="aarch64", memory=megabytes << 20, backends=backends)


PROFILES = {
    "pi-zero2": _board(512, "neon"),
    "pi3": _board(1024, "neon"),
    "pi4": _board(1024, "neon-a72"),
    "pi5": _board(2048, "neon-dot"),
    "coral-usb": _board(1024, "neon", tpu=True),
    "coral-dev": _board(1024, "neon", tpu=True),
    "cortex-m4": microcontroller(
        "cortex-m4",
        operators=_MICRO_OPERATORS,
        types=("i8", "f32"),
        per_channel=True,
        arena=192 * 1024,
        flash=512 * 1024,
    ),
}


def load_profile(device: str | PathLike[str]) -> Capabilities:
    """A built-in name, or the path of a file from `edgeq probe --json`."""
    if isinstance(device, str) and device.lower() in PROFILES:
        return PROFILES[device.lower()]
    if not Path(device).exists():
        raise UsageError(
            f"there is no device or file {str(device)!r}. Name one of {', '.join(PROFILES)}, "
            "or a file saved with `edgeq probe --json`."
        )
    with Path(device).open("rb") as file:
        data = file.read(MAX_BYTES)
    try:
        return _parse(data.decode("utf-8-sig"))
    except (UnicodeDecodeError, RecursionError, msgspec.DecodeError, UsageError) as error:
        reason = str(error).rstrip(".")
        raise UsageError(
            f"{device} is not a profile as `edgeq probe --json` saves one: {reason}."
        ) from None


class _Versioned(msgspec.Struct):
    format: int


def _parse(text: str) -> Capabilities:
    if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
        raise UsageError(f"it has format {version}, and this edgeq reads {FORMAT}; upgrade edgeq")
    profile = msgspec.json.decode(text, type=Capabilities)
    # A misspelt limit would otherwise be no limit at all.
    fields = msgspec.json.decode(text)
    for given, kind in ((fields, Capabilities), *((b, Backend) for b in fields["backends"])):
        if unknown := given.keys() - kind.__struct_fields__:
            raise UsageError(f"{min(unknown)!r} is not one of {', '.join(kind.__struct_fields__)}")
    if not profile.backends:
        raise UsageError("it lists no backend")
    for backend in profile.backends:
        if backend.name not in (*BACKENDS, "serial"):
            raise UsageError(f"{backend.name!r} is not one of {', '.join(BACKENDS)}, serial")
        for name in backend.types or ():
            if name not in FLOATS:
                parse_type(name)
    return profile
