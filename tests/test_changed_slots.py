"""The kernels with which replicas find and exchange their changes, run in this process."""

import distributed
import numpy as np
from helpers import QUICK, clicks, write

import fmstream

SETTINGS = QUICK | {"cross": "site:ad"}


def test_replicas_on_threads_learn_what_one_process_does(tmp_path):
    data, test = (
        write(tmp_path / "log.parquet", clicks(20_000), row_group_size=2500),
        clicks(2000, 9),
    )
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path / "dask",
        ) as cluster,
    ):
        shared = fmstream.train(data, "shared", cluster=cluster.scheduler_address, **SETTINGS)
    alone = fmstream.train(data, **SETTINGS)
    assert np.corrcoef(shared.predict(test), alone.predict(test))[0, 1] > 0.8
