"""Object storage and a cluster, both on loopback. Run from the project's folder."""

import os
import sys
import tempfile
from pathlib import Path

import lodtool
from lodtool.storage.cluster import Cluster
from tests import servers

from .measure import header, row

DOWNLOAD = "import sys, fsspec; fsspec.filesystem('s3').get_file(*sys.argv[1:])"


def remote(meter, data):
    with tempfile.TemporaryDirectory(dir=data.folder) as folder:
        s3 = servers.S3(Path(folder))
        os.environ.update(s3.environment)
        try:
            s3.start()
            header("", "local `validate`, s", "download with s3fs, s", "`validate`", "`inspect`, s")
            for name, path in data.each():
                s3.fs.put(str(path), url := f"s3://data/{name}")
                download = meter.process(sys.executable, "-c", DOWNLOAD, url, meter.scratch / "a")
                costs = meter.lodtool("validate", url), meter.lodtool("inspect", url).seconds
                row(name, meter.lodtool("validate", path).seconds, download.seconds, *costs)
                s3.fs.rm(url)
        finally:
            s3.stop()


def cluster(meter, data):
    with servers.dask_cluster() as client:
        pool = Cluster(client)
        task = meter.call(lambda: list(pool.map(abs, range(1000))))
        header(f"an empty task: {task:.1f} ms", "`validate`, local, s", "on 2 Dask workers, s")
        for name, path in data.each():
            there = meter.call(lambda path=path: lodtool.validate(path, scheduler=client))
            row(name, meter.lodtool("validate", path).seconds, there)


SUITES = (remote, cluster)
