import json

import numpy as np
import pytest
from click.testing import CliRunner

from streamdet_tools.cli import main
from streamdet_tools.reproduction import writing
from streamdet_tools.reproduction.exhibits import Exhibit

pytestmark = pytest.mark.slow


def test_rows_are_written_as_json_and_markdown(tmp_path):
    rows = [{"name": "a|b", "ours": np.float64(-0.123456)}, {"ours": 65536, "published": None}]
    writing.write_exhibits([Exhibit("t", "Title", rows)], tmp_path / "new" / "output")
    assert (tmp_path / "new/output/results.md").read_text("utf-8").splitlines()[-4:] == [
        "| name | ours | published |",
        "| --- | --- | --- |",
        r"| a\|b | −0.1235 |  |",
        "|  | 65,536 |  |",
    ]
    results = json.loads((tmp_path / "new/output/results.json").read_bytes())
    assert results == {"quick": False, "exhibits": {"t": {"title": "Title", "rows": rows}}}


def test_quick_run_writes_all_exhibits(tmp_path):
    arguments = ["reproduce", "--paper", "fraser", "--quick", "-o", str(tmp_path)]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    names = [*(f"fraser-figure-{number}" for number in range(2, 8)), "fraser-against-snr"]
    page = (tmp_path / "results.md").read_text("utf-8")
    assert "quick run" in page
    for name in names:
        assert f"({name}.png)" in page
        assert 1000 < (tmp_path / f"{name}.png").stat().st_size < 80_000

    results = json.loads((tmp_path / "results.json").read_bytes())["exhibits"]
    uniform, linear, hfhmm, nonlinear = results["fraser-table-1"]["rows"]
    for row in uniform, linear, nonlinear:
        assert row["nats"] == pytest.approx(row["nats, published"], abs=0.02)
    assert hfhmm["nats"] < linear["nats"] - 2
    weakest, *_, strongest = results["fraser-figure-7"]["rows"]
    assert weakest["area"] == pytest.approx(0.5, abs=0.1)
    assert strongest["area"] > 0.8
