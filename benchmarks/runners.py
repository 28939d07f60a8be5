"""qfuse and its peers: how each quantizes a model and runs it, each with its best settings."""

import json
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks.case import Case, first_output, tensors
from benchmarks.data import Array, Batch, batches
from benchmarks.models import Network

Run = Callable[[Batch], Any]


@dataclass(frozen=True)
class Quantizer(ABC):
    """Keeps its model, and that model's outputs, in a folder of the case's cache."""

    name: str
    package: ClassVar[str]

    @abstractmethod
    def quantize(self, case: Case, batch: int, folder: Path) -> None:
        """Writes `model.*` into `folder`."""

    @abstractmethod
    def open(self, folder: Path, threads: int) -> Run: ...

    def warm_up(self, case: Case, batch: int) -> None:
        """Work that does not count as time to quantize: downloads and the export to ONNX."""
        case.onnx(batch)

    def folder(self, case: Case, batch: int) -> Path:
        return case.folder / f"{self.name}-b{batch}"

    def ensure(self, case: Case, batch: int, fresh: bool = False) -> dict[str, Any]:
        """Quantizes, unless the cache has this version's result. Returns what that cost."""
        folder = self.folder(case, batch)
        record = folder / "record.json"
        if not fresh and record.exists():
            known: dict[str, Any] = json.loads(record.read_text())
            if known["version"] == self.version():
                return known
        self.warm_up(case, batch)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        wall, cpu = time.perf_counter(), time.process_time()
        self.quantize(case, batch, folder)
        known = {
            "version": self.version(),
            "quantize_seconds": time.perf_counter() - wall,
            "quantize_cpu_seconds": time.process_time() - cpu,
            "file_bytes": sum(path.stat().st_size for path in folder.glob("model.*")),
        }
        record.write_text(json.dumps(known))
        return known

    def version(self) -> str:
        return version(self.package)

    def outputs(self, case: Case, threads: int) -> Array:
        """The logits on the evaluation samples, taken one at a time."""
        self.ensure(case, 1)
        folder = self.folder(case, 1)
        path = folder / "outputs.npy"
        if not path.exists():
            run = self.open(folder, threads)
            rows = [first_output(run(batch)).copy() for batch in batches(case.evaluation, 1)]
            np.save(path, np.concatenate(rows))
        return np.asarray(np.load(path))


class Qfuse(Quantizer):
    """The default recipe. One file serves every batch size."""

    def version(self) -> str:
        return "checkout"

    def warm_up(self, case: Case, batch: int) -> None:
        _ = case.model, case.calibration

    def folder(self, case: Case, batch: int) -> Path:
        return case.folder / self.name

    def quantize(self, case: Case, batch: int, folder: Path) -> None:
        import qfuse

        calibration = [tensors(sample) for sample in batches(case.calibration, 1)]
        qfuse.quantize(case.model, calibration).save(folder / "model.qf")

    def load(self, folder: Path, threads: int) -> Any:
        import qfuse.runtime

        return qfuse.runtime.load(folder / "model.qf", threads=threads)

    def open(self, folder: Path, threads: int) -> Run:
        model = self.load(folder, threads)
        return lambda batch: model(**batch)


@dataclass(frozen=True)
class OnnxRuntime(Quantizer):
    """Per-channel weights and uint8 activations: QDQ if static, MatMul alone if dynamic."""

    weight_bits: int
    dynamic: bool = False
    package = "onnxruntime"

    def quantize(self, case: Case, batch: int, folder: Path) -> None:
        self.quantize_file(case.onnx(batch), _peer_calibration(case, batch), folder)

    def quantize_file(self, path: Path, calibration: list[Batch], folder: Path) -> None:
        from onnxruntime import quantization as ort

        paths = path, folder / "model.onnx"
        weights = {
            "per_channel": True,
            "reduce_range": self.weight_bits == 7,
            "weight_type": ort.QuantType.QInt8,
        }
        if self.dynamic:
            ort.quantize_dynamic(*paths, op_types_to_quantize=["MatMul"], **weights)
            return
        samples = iter(calibration)

        class Reader(ort.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> Batch | None:
                return next(samples, None)

        form = {"quant_format": ort.QuantFormat.QDQ, "activation_type": ort.QuantType.QUInt8}
        ort.quantize_static(*paths, Reader(), **form, **weights)

    def open(self, folder: Path, threads: int) -> Run:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, providers=["CPUExecutionProvider"]
        )
        return lambda batch: session.run(None, batch)


class OpenVino(Quantizer):
    """NNCF's post-training quantization, in its transformer mode for those; the latency hint."""

    package = "openvino"

    def quantize(self, case: Case, batch: int, folder: Path) -> None:
        samples = _peer_calibration(case, batch)
        self.quantize_file(case.onnx(batch), samples, folder, case.network.transformer)

    def quantize_file(
        self, path: Path, samples: list[Batch], folder: Path, transformer: bool
    ) -> None:
        import nncf
        import openvino

        model = nncf.quantize(
            openvino.Core().read_model(path),
            nncf.Dataset(samples),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        )
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    def open(self, folder: Path, threads: int) -> Run:
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        (path,) = (*folder.glob("model.xml"), *folder.glob("model.onnx"))
        model = openvino.Core().compile_model(path, "CPU", settings)
        request = model.create_infer_request()
        return lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)


class ExecuTorch(Quantizer):
    """The XNNPACK back end, with per-channel weights, and dynamic scales for transformers."""

    package = "executorch"

    def warm_up(self, case: Case, batch: int) -> None:
        _ = case.model, case.calibration

    def quantize(self, case: Case, batch: int, folder: Path) -> None:
        import torch
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
        from executorch.exir import to_edge_transform_and_lower
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        dynamic = case.network.transformer
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
        export = partial(torch.export.export, args=(), kwargs=tensors(case.example(batch)))
        quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
        if dynamic:
            # This step serves static additions alone, and would turn a mask's indices into floats.
            quantizer.transform_for_annotation = lambda module: module
        with torch.no_grad():
            observed = prepare_pt2e(export(case.model).module(), quantizer)
            for sample in _peer_calibration(case, batch)[: 1 if dynamic else None]:
                observed(**tensors(sample))
            program = export(convert_pt2e(observed))
        lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        (folder / "model.pte").write_bytes(lowered.to_executorch().buffer)

    def open(self, folder: Path, threads: int) -> Run:
        from executorch.extension.pybindings import portable_lib
        from executorch.kernels import quantized  # noqa: F401  (registers its kernels)

        portable_lib._unsafe_reset_threadpool(threads)
        module = portable_lib._load_for_executorch(str(folder / "model.pte"))
        return lambda batch: module.forward(list(tensors(batch).values()))


QFUSE = Qfuse("qfuse")
ORT_STATIC_8 = OnnxRuntime("onnxruntime-static-8bit", 8)
ORT_STATIC_7 = OnnxRuntime("onnxruntime-static-7bit", 7)
ORT_DYNAMIC_8 = OnnxRuntime("onnxruntime-dynamic-8bit", 8, dynamic=True)
ORT_DYNAMIC_7 = OnnxRuntime("onnxruntime-dynamic-7bit", 7, dynamic=True)
OPENVINO = OpenVino("openvino")
EXECUTORCH = ExecuTorch("executorch-xnnpack")
FLOAT = "pytorch-float"


def peers(network: Network) -> list[Quantizer]:
    """Those that are installed."""
    forms = [ORT_DYNAMIC_8, ORT_DYNAMIC_7] if network.transformer else [ORT_STATIC_8]
    return [
        peer for peer in [*forms, ORT_STATIC_7, OPENVINO, EXECUTORCH] if find_spec(peer.package)
    ]


def open_float(case: Case, threads: int) -> Run:
    import torch

    torch.set_num_threads(threads)
    model = case.model

    def run(batch: Batch) -> Any:
        with torch.inference_mode():
            return model(**tensors(batch))

    return run


def _peer_calibration(case: Case, batch: int) -> list[Batch]:
    """Accuracy is judged at batch 1. A model for another static batch size is only timed."""
    return batches(case.calibration, 1) if batch == 1 else [case.example(batch)]
