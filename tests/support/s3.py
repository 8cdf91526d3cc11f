"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import logging
import os

from tests.support.backends import WEED
from tests.support.processes import Job, reserved_port

IDENTITIES = {"owner": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}


class S3Server:
    def __init__(self, folder, stack):
        self._folder, self._job = folder, None
        parts = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = {part: stack.enter_context(reserved_port()) for part in parts}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        people = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": "secret"}], "actions": actions}
            for name, actions in IDENTITIES.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": people}))
        stack.callback(self.kill)

    def environment(self, identity="owner"):
        """All that a client needs, so that it looks nowhere else."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": identity,
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # so that the retries are abreast's own
        }

    def client(self):
        import s3fs

        options = {"use_listings_cache": False, "skip_instance_cache": True}
        config = {"retries": {"total_max_attempts": 1}}
        return s3fs.S3FileSystem(
            key="owner", secret="secret", endpoint_url=self.endpoint, config_kwargs=config, **options
        )

    def start(self):
        flags = {**self._ports, "dir": self._folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.port.iceberg": 0}
        flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 256, "volume.max": 40, "s3": "true"}
        flags |= {"s3.config": self._folder / "s3.json", "master.electionTimeout": "200ms"}
        flags |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
        self._job = Job([WEED, "server", *(f"-{name}={value}" for name, value in flags.items())], cwd=self._folder)
        client = self.client()

        def serves():
            with contextlib.suppress(Exception):
                if not client.exists("bucket"):
                    client.mkdir("bucket")
                client.pipe_file("bucket/ready", bytes(100_000))
                return client.cat_file("bucket/ready")

        logging.disable(logging.WARNING)
        try:
            self._job.wait_for(serves)
        finally:
            logging.disable(logging.NOTSET)

    def signal(self, number):
        self._job.process.send_signal(number)

    def kill(self):
        if self._job is not None:
            self._job.__exit__()
            self._job = None
