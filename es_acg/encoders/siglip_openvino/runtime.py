"""The OpenVINO runtime: importing it without telemetry, and compiling and running a graph on the CPU."""

import hashlib
import io
import os
import sys
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from es_acg.encoders.hub import ensure_cache_entry
from es_acg.errors import ModelUnavailableError, format_exception
from es_acg.linalg import Vector

# oneDNN reads the first of these variables and OpenVINO the second. No model compiles if they disagree.
_ISA_LIMIT_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "OV_CPU_MAX_ISA")
_ISA_LIMIT = next(filter(None, map(os.environ.get, _ISA_LIMIT_VARIABLES)), None)


def _import_openvino() -> Any:
    """Import OpenVINO with a consistent instruction set limit, and without its model converter.

    The converter sends a usage event when it is imported. The package treats it as optional.
    """
    if _ISA_LIMIT:
        os.environ.update(dict.fromkeys(_ISA_LIMIT_VARIABLES, _ISA_LIMIT))
    converter_module = "openvino.tools.ovc"
    sys.modules.setdefault(converter_module, None)  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if sys.modules[converter_module] is None:
            del sys.modules[converter_module]
    return openvino


ov = _import_openvino()
_core = ov.Core()


def save_graph(graph: Any, output_directory: Path) -> None:
    """Write `graph` to `output_directory` in OpenVINO's portable format, which any CPU can compile."""
    try:
        ov.save_model(graph, output_directory / "model.xml", compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(f"the disk may be full: {error}") from error


class InferenceSession:
    """A saved graph, compiled for this CPU. It is thread-safe.

    Args:
        graph_directory: The output directory of `save_graph`.
        performance_hint: What OpenVINO optimizes for.
        **properties: Further OpenVINO properties.

    Raises:
        ModelUnavailableError: The graph or its compiled copy is corrupt.
    """

    def __init__(
        self, graph_directory: Path, performance_hint: Literal["LATENCY", "THROUGHPUT"], **properties: Any
    ) -> None:
        properties |= {"PERFORMANCE_HINT": performance_hint, "ENABLE_CPU_PINNING": False}
        try:
            compiled_model = self._load_compiled_model(graph_directory, properties)
        except (RuntimeError, OSError, ValueError) as error:
            raise ModelUnavailableError(
                f"Cannot load the converted model ({format_exception(error)}). "
                f"Delete {graph_directory.parent}, and it will be converted again."
            ) from error
        self._idle_requests: LifoQueue[Any] = LifoQueue()
        for _ in range(compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")):
            self._idle_requests.put(compiled_model.create_infer_request())

    def run_inference(self, *inputs: NDArray[Any]) -> Vector:
        """Return the flattened output for `inputs`, which are those of one sample, without a batch axis.

        A batch would be no faster, and a batch size of 1 makes each result independent of the other samples.
        """
        request = self._idle_requests.get()
        try:
            output: Vector = request.infer([array[None] for array in inputs], share_outputs=True)[0].flatten()
            return output
        finally:
            self._idle_requests.put(request)

    def _load_compiled_model(self, graph_directory: Path, properties: dict[str, Any]) -> Any:
        """Compilation takes seconds, so its result is stored in the model cache if that is writable."""
        compile_model = partial(_core.compile_model, graph_directory / "model.xml", "CPU", properties)

        def export_model(output_directory: Path) -> None:
            stream = io.BytesIO()
            compile_model().export_model(stream)
            (output_directory / "model.blob").write_bytes(stream.getbuffer())

        try:
            blob_directory = ensure_cache_entry(f"{graph_directory.name}-{_compute_platform_key()}", export_model)
        except ModelUnavailableError:
            return compile_model()
        # The imported model reads from this memory map for its whole lifetime.
        self._mapped_blob = ov.Tensor(np.memmap(blob_directory / "model.blob", np.uint8, "c"), shared_memory=True)
        return _core.import_model(self._mapped_blob, "CPU", properties)


def _compute_platform_key() -> str:
    """Return a hash of the hardware and software properties that a compiled model depends on."""
    properties = [_core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    properties += [ov.get_version(), _ISA_LIMIT, _core.get_property("CPU", "RANGE_FOR_STREAMS")]
    return hashlib.sha256(repr(properties).encode()).hexdigest()[:12]
