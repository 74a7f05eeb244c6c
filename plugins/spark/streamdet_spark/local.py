"""A cluster of separate processes on this machine, for trials, tests and benchmarks."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pyspark
from pyspark import SparkContext
from pyspark.sql import SparkSession

_LOOPBACK = "127.0.0.1"


@contextmanager
def cluster(
    executors: int = 2, settings: Mapping[str, str] | None = None
) -> Iterator[SparkSession]:
    """Start a local Spark cluster on loopback, and stop it when the context exits.

    Parameters
    ----------
    executors : the number of executor processes, each with one core and 1 GiB.
    settings : Spark configuration that overrides the defaults.
    """
    with TemporaryDirectory() as home, patch.dict(os.environ, _prepare_environment(Path(home))):
        defaults = {
            "spark.driver.host": _LOOPBACK,
            "spark.driver.bindAddress": _LOOPBACK,
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.shuffle.partitions": str(executors),
            "spark.sql.warehouse.dir": f"{home}/warehouse",
            "spark.local.dir": home,
        }
        builder = SparkSession.builder.master(f"local-cluster[{executors},1,1024]")
        try:
            with builder.config(map=defaults | dict(settings or {})).getOrCreate() as spark:
                yield spark
        finally:
            _stop_jvm()


def _prepare_environment(home: Path) -> dict[str, str]:
    """Workers write under SPARK_HOME, so link the installed package into `home`."""
    package = Path(pyspark.__file__).parent
    for name in "bin", "jars", "python":
        (home / name).symlink_to(package / name)
    (home / "RELEASE").touch()
    scala = next(package.glob("jars/spark-core_*")).name.removeprefix("spark-core_").split("-")[0]
    return {
        "SPARK_HOME": str(home),
        "SPARK_SCALA_VERSION": scala,
        "SPARK_LOCAL_IP": _LOOPBACK,
        "SPARK_LOCAL_HOSTNAME": _LOOPBACK,
        "PYSPARK_PYTHON": sys.executable,
    }


def _stop_jvm() -> None:
    """PySpark keeps the driver's JVM until Python exits. Closing the JVM's stdin stops it."""
    if gateway := SparkContext._gateway:
        gateway.shutdown()
        gateway.proc.communicate()
        SparkContext._gateway = SparkContext._jvm = None
