"""A run in an MLflow tracking store."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from abreast.callbacks.base import Logger, Record
from abreast.callbacks.loggers.scalars import scalars, unsent
from abreast.history import require
from abreast.storage.paths import Content, as_location, put

MAX_BATCH = 1000  # MLflow's limit


class MLflowLogger(Logger):
    """Logs scalars to an MLflow run, which a resumed fit continues. Needs `pip install 'abreast[mlflow]'`.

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
        self._sent = {last.key: last.step for last in self._client.get_run(self._id).data.to_proto().metrics}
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


def _key(name: str) -> str:
    """Escapes what MLflow refuses in a metric name: most punctuation, and relative path components."""
    parts = re.sub(r"[^\w./ -]", lambda found: f"_{ord(found[0]):x}_", name).split("/")
    return "/".join(part if part.strip(".") else f"_{part}" for part in parts)[:250]
