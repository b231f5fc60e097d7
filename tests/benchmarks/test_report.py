from benchmarks.report import draw_chart, tables

RESULTS = {
    "gpu": "a GPU",
    "workloads": {
        "fast": {"stepgraph": {"ms": 2.0, "ok": True}, "peer": {"ms": 5.0}},
        "wrong": {"stepgraph": {"ms": 1.0, "ok": False}},
        "large": {"update": {"floor_ms": 2.0, "lamb_ms": 2.5}},
        "varying": {"lengths_stepgraph": {"ms": 5.0, "reserved_mb": [9, 9], "ok": False}},
    },
}


def test_tables_give_ratios_and_show_what_failed_or_did_not_run():
    lines = tables(RESULTS).splitlines()
    assert "| fast | 2.00 | 5.00 | 2.50x | passed |" in lines
    assert any(line.startswith("| wrong") and line.endswith("| FAILED |") for line in lines)
    assert any(line.startswith("| large") and "1.25x" in line for line in lines)
    assert "| varying | 5.00 | 9 9 | FAILED |" in lines
    assert not any("Peak memory" in line for line in lines)


def test_the_chart_is_drawn_from_partial_results(tmp_path):
    draw_chart(RESULTS, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
