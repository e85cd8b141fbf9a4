"""Each way to run a job. It imports only what it needs, since start-up is timed, and yields `(index, result)`."""

import concurrent.futures
import dataclasses
import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Results = Iterator[tuple[int, Any]]
CORES = len(os.sched_getaffinity(0))
PRELOAD = {
    "photos": [],
    "texts": ["transformers.models.bert.modeling_bert", "transformers.models.auto.tokenization_auto"],
}


@dataclasses.dataclass
class Entry:
    job_name: str
    items: list[str]
    model_name: str
    device: str
    folder: Path

    @property
    def job(self) -> Any:
        return importlib.import_module(f"batch_jobs.{self.job_name}")

    def model(self) -> Any:
        import torch

        return self.job.Model(self.model_name, torch.float16 if self.device == "cuda" else torch.float32)

    def preprocessor(self) -> Any:
        return self.job.preprocessor(self.model_name)

    def without_items(self) -> "Entry":
        return dataclasses.replace(self, items=[])


def with_gpupool(entry: Entry, **options: Any) -> Results:
    from gpupool import GPUPoolExecutor

    with GPUPoolExecutor(1, preload=PRELOAD[entry.job_name]) as ex:
        job = entry.job
        options |= {"preprocess": entry.preprocessor(), "batch_size": job.BATCH_SIZE, **job.OPTIONS}
        yield from enumerate(ex.map_batches(entry.model(), entry.items, **options))
        print(ex.stats())


def with_checkpoint(entry: Entry) -> Results:
    return with_gpupool(entry, checkpoint=entry.folder / f"{os.getpid()}.db")


def _read_bytes(path: str) -> bytes:
    return Path(path).read_bytes()


def decoding_on_the_gpu(entry: Entry) -> Results:
    from gpupool import GPUPoolExecutor

    with GPUPoolExecutor(workers_per_device=4) as ex:
        options = {"preprocess": _read_bytes, "batch_size": entry.job.BATCH_SIZE, "cpu_workers": 4}
        yield from enumerate(ex.map_batches(entry.model().from_jpeg, entry.items, **options))


_preprocess: Any = None


def _preprocess_all(items: list[str]) -> int:
    for item in items:
        _preprocess(item)
    return len(items)


def preprocessing_alone(entry: Entry) -> Results:
    """The limit: every core, and no result."""
    global _preprocess
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _preprocess = entry.preprocessor()
    chunks = [entry.items[start : start + 128] for start in range(0, len(entry.items), 128)]
    with concurrent.futures.ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as pool:
        yield from enumerate(None for count in pool.map(_preprocess_all, chunks) for _ in range(count))


def run_batch(model: Any, batch: Any, device: str) -> Any:
    if isinstance(batch, dict):
        return model({key: value.to(device, non_blocking=True) for key, value in batch.items()}).cpu().numpy()
    return model(batch.to(device, non_blocking=True)).cpu().numpy()


def data_loader(entry: Entry) -> Results:
    import torch

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    preprocess = entry.preprocessor()
    model = entry.model().to(entry.device)
    loader = torch.utils.data.DataLoader(
        entry.items,
        entry.job.BATCH_SIZE,
        num_workers=CORES,
        collate_fn=lambda items: entry.job.collate([preprocess(item) for item in items]),
        pin_memory=entry.device == "cuda",
        multiprocessing_context="fork",
    )
    yield from enumerate(row for batch in loader for row in run_batch(model, batch, entry.device))


def encode(entry: Entry) -> Results:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(entry.model_name, device=entry.device)
    model = model.half() if entry.device == "cuda" else model.float()
    step = max(1, len(entry.items) // 4)  # in parts only so that the first can count as start-up
    parts = (entry.items[start : start + step] for start in range(0, len(entry.items), step))
    yield from enumerate(row for part in parts for row in model.encode(part, batch_size=entry.job.BATCH_SIZE))


class _Preprocess:
    """For Ray Data and Daft: a column of rows, as arrays. A text's is its token ids."""

    def __init__(self, entry: Entry) -> None:
        self._preprocess = entry.preprocessor()
        self._is_text = entry.job_name == "texts"

    def rows(self, items: Any) -> Any:
        import numpy as np

        rows = [self._preprocess(item) for item in items]
        return [np.array(row["input_ids"]) for row in rows] if self._is_text else np.stack(rows)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"index": batch["index"], "row": self.rows(batch["item"])}


class _Predict:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._model = entry.model().to(entry.device)

    def results(self, rows: Any) -> Any:
        import numpy as np
        import torch

        if self._entry.job_name == "texts":
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
            return run_batch(self._model, {"input_ids": ids, "attention_mask": (ids != 0).long()}, self._entry.device)
        return run_batch(self._model, torch.from_numpy(np.asarray(rows)), self._entry.device)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"index": batch["index"], "result": self.results(batch["row"])}


def ray_data(entry: Entry) -> Results:
    import pyarrow
    import ray

    gpus = int(entry.device == "cuda")
    ray.init(
        address="local",
        include_dashboard=False,
        logging_level="ERROR",
        num_cpus=CORES,
        num_gpus=gpus,
        _temp_dir=str(entry.folder / "ray"),
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    size = entry.job.BATCH_SIZE
    table = pyarrow.table({"index": range(len(entry.items)), "item": entry.items})
    data = ray.data.from_arrow([table.slice(start, 4 * size) for start in range(0, len(table), 4 * size)])
    for stage, actors, share in [
        (_Preprocess, max(1, CORES - 1), {"num_cpus": 1}),
        (_Predict, 1, {"num_cpus": 1, "num_gpus": gpus}),
    ]:
        arguments = {"fn_constructor_args": [entry.without_items()], "compute": ray.data.ActorPoolStrategy(size=actors)}
        data = data.map_batches(stage, batch_size=size, **arguments, **share)
    for batch in data.iter_batches(batch_size=None):
        yield from zip(batch["index"].tolist(), batch["result"], strict=True)
    ray.shutdown()


def with_daft(entry: Entry) -> Results:
    import daft
    import numpy as np

    settings = entry.without_items()
    size = entry.job.BATCH_SIZE
    is_text = entry.job_name == "texts"
    row_type = (
        daft.DataType.list(daft.DataType.int64())
        if is_text
        else daft.DataType.tensor(daft.DataType.uint8(), (224, 224, 3))
    )
    result_type = daft.DataType.embedding(daft.DataType.float32(), 384) if is_text else daft.DataType.int64()

    @daft.cls(max_concurrency=max(1, CORES - 1), use_process=True)
    class Preprocess:
        def __init__(self) -> None:
            self.stage = _Preprocess(settings)

        @daft.method.batch(return_dtype=row_type, batch_size=size)
        def run(self, items: daft.Series) -> Any:
            return list(self.stage.rows(items.to_pylist()))

    @daft.cls(max_concurrency=1, use_process=True, gpus=int(entry.device == "cuda"))
    class Predict:
        def __init__(self) -> None:
            self.stage = _Predict(settings)

        @daft.method.batch(return_dtype=result_type, batch_size=size)
        def run(self, rows: daft.Series) -> Any:
            results = self.stage.results(rows.to_pylist())
            return list(results.astype(np.float32)) if is_text else results

    frame = daft.from_pydict({"index": list(range(len(entry.items))), "item": entry.items}).into_batches(size)
    frame = frame.select("index", Predict().run(Preprocess().run(frame["item"])).alias("result"))
    for part in frame.iter_partitions():
        columns = part.to_pydict()
        yield from zip(columns["index"], columns["result"], strict=True)


@dataclasses.dataclass
class Contender:
    run: Callable[[Entry], Results]
    # By job: the share of the items that it gets, so that a slow one takes no longer.
    shares: dict[str, float]
    needs: str = "torch"
    # It may reach for the network, so it runs where there is only loopback.
    is_isolated: bool = False


CONTENDERS = {
    "gpupool": Contender(with_gpupool, {"photos": 1, "texts": 1}),
    "checkpoint": Contender(with_checkpoint, {"photos": 1, "texts": 1}),
    "nvjpeg": Contender(decoding_on_the_gpu, {"photos": 1}, "torchvision"),
    "preprocess": Contender(preprocessing_alone, {"photos": 0.6, "texts": 0.5}),
    "DataLoader": Contender(data_loader, {"photos": 1, "texts": 0.3}),
    "encode": Contender(encode, {"texts": 0.06}, "sentence_transformers"),
    "Ray Data": Contender(ray_data, {"photos": 0.75, "texts": 0.3}, "ray", is_isolated=True),
    "Daft": Contender(with_daft, {"photos": 0.5, "texts": 0.2}, "daft", is_isolated=True),
}
