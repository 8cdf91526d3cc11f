"""A run in an MLflow tracking store."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from abreast.callbacks.base import Logger, Record
from abreast.callbacks.loggers.media import media_kind, pil_image_of, safe_path
from abreast.callbacks.loggers.scalars import scalars, unsent
from abreast.history import require
from abreast.storage.paths import Content, as_location, put

MAX_BATCH, MAX_PARAMS = 1000, 100  # MLflow's limits on one call
MAX_ASPECT = 250  # MLflow's thumbnail of a thinner image would have no pixels, which makes it raise
MAX_WAITING = 64  # images and texts, which wait in memory for a slow server


class MLflowLogger(Logger):
    """Logs scalars, images, texts and hyperparameters to MLflow. Needs the package `mlflow`.

    A resumed fit continues the same MLflow run.

    Args:
        experiment: The experiment's name. It is created if it does not exist. By default it is the one that
            MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID names, or else "Default".
        tracking_uri: The tracking server or store. Defaults to MLflow's own setting.
        name: The run's name. Defaults to the name of `run_dir`.
        params: Parameters to log when the run is created, in addition to the seed.
        tags: Tags of the run.
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        require("mlflow", "mlflow", "MLflowLogger")
        self._experiment, self._uri, self._name = experiment, tracking_uri, name
        self._params, self._tags = dict(params or {}), dict(tags or {})
        self._sender: ThreadPoolExecutor | None = None
        self.run_id: str | None = None
        """The MLflow run's id, once a fit has started."""

    def open(self, start: Record) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        self._client, self._metric = MlflowClient(self._uri), Metric
        id_file = None if start["run_dir"] is None else as_location(start["run_dir"]) / "mlflow-run.txt"
        if not (start["step"] or start["restarted"]):
            self.run_id = None
        elif id_file is not None and id_file.is_file():
            self.run_id = id_file.read_bytes().decode("utf-8-sig").strip() or None
        if self.run_id is None:
            self.run_id = self._create(start)
            if id_file is not None:
                put(id_file, Content.of(f"{self.run_id}\n".encode()))
        self._id = self.run_id
        self._client.update_run(self._id, status="RUNNING")
        data = self._client.get_run(self._id).data
        self._sent = {last.key: last.step for last in data.to_proto().metrics}
        self._sent_params: dict[str, str] = dict(data.params)
        self._sent_images: dict[str, int] | None = None
        self._media: deque[Future[None]] = deque(maxlen=MAX_WAITING)
        self._status = "FAILED"
        self._queue: deque[Any] = deque()
        self._futures: deque[Future[None]] = deque()
        self._sender = ThreadPoolExecutor(1, "abreast-mlflow")  # a distant server must not hold up the steps

    def _create(self, start: Record) -> str:
        name = self._name or (start["run_dir"] and as_location(start["run_dir"]).name)
        run_id = self._client.create_run(self._experiment_id(), tags=self._tags, run_name=name).info.run_id
        for key, value in {"seed": start["seed"], **self._params}.items():
            self._client.log_param(run_id, key, value)
        return run_id

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        if (found := self._client.get_experiment_by_name(name := name or "Default")) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:  # the jobs of an array start together, and another may have been first
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return found.experiment_id

    def log(self, record: Record) -> None:
        if record["kind"] == "end":
            self._status = "KILLED" if record["status"] == "interrupted" else "FINISHED"
        values = {_key(name): value for name, value in scalars(record).items()}
        for key, value in unsent(values, record["step"], self._sent).items():
            self._queue.append(self._metric(key, float(value), int(record["time"] * 1000), record["step"]))
        if kind := media_kind(record):
            senders = {"image": self._send_image, "text": self._send_text, "hyperparameters": self._send_params}
            self._submit(senders[kind], record)

    def _submit(self, send: Callable[[Record], None], record: Record) -> None:
        assert self._sender is not None
        if len(self._media) == MAX_WAITING:
            self._media[0].result()
        self._media.append(self._sender.submit(send, record))
        self._futures.append(self._media[-1])

    def _send_image(self, record: Record) -> None:
        if self._sent_images is None:  # not before, since a run without images may have no place for artifacts
            self._sent_images = _last_steps(each.path for each in self._client.list_artifacts(self._id, "images"))
        fresh = unsent({safe_path(record["name"]): pil_image_of(record)}, record["step"], self._sent_images)
        for key, image in fresh.items():
            if max(image.size) > MAX_ASPECT * min(image.size):
                self._client.log_image(self._id, image, f"images/{key}/{record['step']:08}.png")
            else:
                time = int(record["time"] * 1000)
                self._client.log_image(self._id, image, key=key, step=record["step"], timestamp=time, synchronous=True)

    def _send_text(self, record: Record) -> None:
        self._client.log_text(self._id, record["text"], f"text/{safe_path(record['name'])}/{record['step']:08}.txt")

    def _send_params(self, record: Record) -> None:
        from mlflow.entities import Param

        fresh = []
        for name, value in record["params"].items():
            if key := _param_key(_key(str(name))[:220], str(value), record["step"], self._sent_params):
                self._sent_params[key] = str(value)
                fresh.append(Param(key, str(value)))
        for first in range(0, len(fresh), MAX_PARAMS):
            self._client.log_batch(self._id, params=fresh[first : first + MAX_PARAMS], synchronous=True)

    def flush(self) -> None:
        assert self._sender is not None
        while self._futures and self._futures[0].done():
            self._futures.popleft().result()
        if self._queue:
            self._futures.append(self._sender.submit(self._send))

    def _send(self) -> None:
        while count := min(len(self._queue), MAX_BATCH):
            self._client.log_batch(self._id, [self._queue.popleft() for _ in range(count)], synchronous=True)

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            try:
                for future in self._futures:
                    future.result()
            finally:
                sender.shutdown(wait=False, cancel_futures=True)
            self._client.set_terminated(self._id, self._status)


def _last_steps(files: Iterable[str]) -> dict[str, int]:
    """The last step of each image. MLflow keeps the key and the step in the file's name, in one of two spellings."""
    found = filter(None, (re.match(r"images/(.*?)[+%]step[+%](\d+)[+%]", name) for name in files))
    return dict(sorted((re.sub("[~#]", "/", each[1]), int(each[2])) for each in found))


def _param_key(name: str, value: str, step: int, sent: Mapping[str, str]) -> str | None:
    """MLflow never changes a parameter, so a new value needs a new key. None if the value is the latest already."""
    if name not in sent:
        return name
    prefix = f"{name} from step "
    changes = [key for key in sent if key.startswith(prefix)]
    if sent[max(changes, key=lambda key: [*map(int, re.findall(r"\d+", key))], default=name)] == value:
        return None
    keys = (f"{prefix}{step}" + (f".{again}" if again else "") for again in range(len(changes) + 1))
    return next(key for key in keys if key not in sent)


def _key(name: str) -> str:
    """Escapes what MLflow refuses in a metric name: most punctuation, and relative path components."""
    parts = re.sub(r"[^\w./ -]", lambda found: f"_{ord(found[0]):x}_", name).split("/")
    return "/".join(part if part.strip(".") else f"_{part}" for part in parts)[:250]
