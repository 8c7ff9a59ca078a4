"""A fit from Parquet on two Dask workers of 1 GB each, with data larger than their memory.

Usage: python benchmarks/cluster.py [--rows 20000000]

It needs about 7 GB of temporary disk space: the files, and what the workers spill.
"""

import argparse
import tempfile
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import psutil
from distributed import Client, LocalCluster

from milr_stats import MILogit, datasets

TRUTH = np.r_[-2.5, np.resize([0.6, -0.4, 0.2, 0.0], 20)]
BAGS_A_FILE = 20_000


def write(folder: Path, n_rows: int) -> None:
    for part in range(n_rows // (10 * BAGS_A_FILE)):
        data = datasets.make_bags(BAGS_A_FILE, TRUTH, bag_size=10, rng=part)
        data["bag"] += part * BAGS_A_FILE
        data.to_parquet(folder / f"{part:04}.parquet", compression=None, use_dictionary=False)


def loopback_bytes() -> int:
    """All that the client, scheduler and workers say to each other, heartbeats included."""
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    n_rows = parser.parse_args().rows
    workers = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GB"}
    with (
        # Otherwise the scheduler now and then moves a partition to an idle worker.
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(**workers, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        write(Path(folder), n_rows)
        before, started = set(client.nthreads()), time.perf_counter()
        model = MILogit.from_formula("label ~ .", dd.read_parquet(folder), bags="bag")
        built = time.perf_counter()
        res = model.fit()
        print(f"Model: {built - started:.0f} s. Fit: {time.perf_counter() - built:.0f} s.")
        print(f"Converged: {res.converged}, in {res.mle_retvals['iterations']} steps on all rows.")
        print(
            f"Largest |estimate − truth| / error: {abs((res.params - TRUTH) / res.bse).max():.1f}"
        )
        sent = loopback_bytes()
        model.hessian(res.params)
        print(f"One iteration sends {(loopback_bytes() - sent) / 1e6:.1f} MB.")
        print(f"Workers restarted: {len(before - set(client.nthreads()))}")


if __name__ == "__main__":
    main()
