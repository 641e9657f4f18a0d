"""What each backend is known to accept, and the built-in profiles of common boards."""

from collections.abc import Iterable

import msgspec

from edgeq.preflight import EDGETPU_OPERATOR
from edgeq.preflight.capabilities import (
    DETECTION_OPERATOR,
    FORMAT,
    BackendProfile,
    Capabilities,
    microcontroller,
)
from edgeq.preflight.versions import TFLITE_RUNTIME_2_14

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


def own_profile(name: str, instruction_set: str | None) -> BackendProfile:
    if instruction_set is None:
        return BackendProfile(name, problem="it needs llvmlite, and 64-bit ARM or x86-64 with AVX2")
    return BackendProfile(name, instruction_set, custom=(DETECTION_OPERATOR,))


def vendor_profile(
    runtime: str, versions: str, lacks: Iterable[str], machine: str
) -> BackendProfile:
    """What was probed, with what no tiny model can show."""
    litert = "litert" in runtime
    known = set() if litert else {"blockwise"}
    if machine.startswith(("arm", "aarch")):
        known.add("weight-minus-128")  # whether it wraps depends on the kernel that a shape gets
    custom = _VENDOR_CUSTOM + _XNNPACK_CUSTOM * litert
    return BackendProfile(
        "tflite", runtime, versions, custom=custom, lacks=tuple(sorted({*lacks, *known}))
    )


_PI_RUNTIME = vendor_profile("tflite-runtime 2.14.0", TFLITE_RUNTIME_2_14, _LACKS_2_14, "aarch64")


def edgetpu_profile(tflite: BackendProfile | None) -> BackendProfile:
    """The delegate runs inside the vendor's runtime, which keeps the operators left to the CPU."""
    if tflite is None:
        return BackendProfile("edgetpu", problem="there is no Edge TPU")
    if tflite.problem:  # the TPU's worker may run under another Python, which has a runtime
        tflite = _PI_RUNTIME
    return msgspec.structs.replace(
        tflite, name="edgetpu", custom=(*tflite.custom, EDGETPU_OPERATOR)
    )


def _board(megabytes: int, instruction_set: str, tpu: bool = False) -> Capabilities:
    """A 64-bit system with tflite-runtime 2.14, and the least memory that it is sold with."""
    native, numpy = own_profile("native", instruction_set), own_profile("numpy", "")
    backends = (edgetpu_profile(_PI_RUNTIME if tpu else None), native, _PI_RUNTIME, numpy)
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
