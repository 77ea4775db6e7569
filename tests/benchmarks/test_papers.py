"""The runner: its queue, its records, its data and its page."""

import gzip
import hashlib
import http.server
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import stdtr

from benchmarks.datasets import DPR_SETS, PCR_SETS, SOURCES, load
from benchmarks.papers import page, tables
from benchmarks.papers.__main__ import main
from benchmarks.papers.catalogue import EXPERIMENTS, FIGURES
from benchmarks.papers.plan import Experiment, Variant, cross, queue
from benchmarks.papers.results import Results, add_record
from benchmarks.papers.verdicts import Claim, judge, lowest
from benchmarks.papers.worker import work

A, B = Variant("a"), Variant("b", {"sizes": [1, 2]})
RUNS = cross([A, B], ["ILI"])


def experiment(perform, *stages):
    return Experiment("test", "", perform, stages, [])


def work_on(folder, perform):
    return work(queue([experiment(perform, RUNS)]), folder, folder)


def test_the_queue_goes_by_stage_then_by_size_and_has_a_shared_run_once():
    large, small, late = A.on("ETTh1"), A.on("ILI"), B.on("ILI")
    assert list(queue([experiment(None, [large], [late, small]), experiment(None, [small])])) == [
        small,
        large,
        late,
    ]


def test_a_failed_run_is_reported_stops_no_other_and_is_tried_again(tmp_path, capsys):
    assert work_on(tmp_path, lambda run, _: {"x": 1 / run.seed}) == RUNS[:2]
    assert "FAILED a on ILI-24, seed 0: ZeroDivisionError" in capsys.readouterr().out
    assert work_on(tmp_path, lambda run, _: {"x": float("nan")}) == RUNS[:2]
    assert work_on(tmp_path, lambda run, _: {"x": -1}) == []
    assert Results(tmp_path).over_seeds(B.on("ILI"), "x") == {0: -1, 1: 1, 2: 0.5}


def test_two_workers_share_the_runs(tmp_path):
    together, done = threading.Barrier(2, timeout=60), []

    def perform(run, _):
        done.append(run)
        together.wait()  # passes only if the other worker is in a run too
        return {}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work_on, [tmp_path] * 2, [perform] * 2)) == [[], []]
    assert len(done) == len(RUNS)
    assert set(Results(tmp_path)) == set(RUNS)


KILLED_WHILE_WRITING = """
import os, sys
from pathlib import Path
from benchmarks.papers.plan import Experiment, Variant, cross, queue
from benchmarks.papers.worker import work

def perform(run, _):
    if run.seed == 1:
        os.fsync = lambda _: os._exit(9)
    return {"x": 1}

runs = cross([Variant("a")], ["ILI"])
work(queue([Experiment("", "", perform, [runs], [])]), Path(sys.argv[1]), Path())
"""


def test_a_killed_worker_leaves_whole_results_and_no_claim(tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == 9
    assert list(Results(tmp_path)) == [A.on("ILI")]
    assert work_on(tmp_path, lambda run, _: {"x": 2}) == []
    assert Results(tmp_path).over_seeds(A.on("ILI"), "x") == {0: 1, 1: 2, 2: 2}


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / "runs.jsonl").write_text("<<<<<<< HEAD\n")
    with pytest.raises(ValueError, match=r"line 1 of .*runs\.jsonl"):
        Results(tmp_path)


def test_the_command_says_where_to_get_absent_data(tmp_path, capsys):
    assert main(["run", "fused", "--data", str(tmp_path), "--results", str(tmp_path)]) == 1
    assert "ILI should have 966 rows of 7 channels. Source: Time-Series-Library" in capsys.readouterr().out
    assert main(["grid", "dprnet", "--list", "--results", str(tmp_path)]) == 0
    assert f"of {12 * 4 * 3 * 2} runs" in capsys.readouterr().out
    assert (
        main(["run", "galaxy", "--sets", "Galaxy1", "--seeds", "2", "--list", "--results", str(tmp_path)])
        == 0
    )
    assert capsys.readouterr().out.count("on Galaxy1-96, seed 2") == 8


def test_each_standard_part_lies_in_its_grid_but_for_sets_of_neither_paper():
    assert (len(DPR_SETS), len(PCR_SETS)) == (12, 11)
    for each in EXPERIMENTS.values():
        in_a_paper = {run for run in each.standard if run.data != "Electricity203"}
        assert in_a_paper <= set(each.grid), each.name


@pytest.fixture
def serve(monkeypatch):
    """Make a data set's downloads these contents, on a loopback server."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(files[self.path])

    def publish(name, contents, **changes):
        files.update({f"/{i}": content for i, content in enumerate(contents)})
        root = f"http://127.0.0.1:{server.server_port}"
        sums = {root + path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
        monkeypatch.setitem(SOURCES, name, SOURCES[name]._replace(downloads=sums, **changes))
        return files

    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield publish
        server.shutdown()


def test_a_download_is_asked_for_checked_and_kept(serve, tmp_path):
    right = gzip.compress(b"0,1,2,3,4,5,6,7\n1,2,3,4,5,6,7,9\n")
    files = serve("Exchange", [right], rows=2)
    with pytest.raises(FileNotFoundError, match="--download"):
        load("Exchange", tmp_path)
    files["/0"] = right[:-1]
    with pytest.raises(ValueError, match="SHA-256"):
        load("Exchange", tmp_path, download=True)
    assert not list(tmp_path.iterdir())
    files["/0"] = right
    load("Exchange", tmp_path, download=True)
    files.clear()
    assert load("Exchange", tmp_path, download=True).to_numpy()[1].tolist() == [1, 2, 3, 4, 5, 6, 9, 7]


def test_nab_machines_are_put_on_one_grid(serve, tmp_path):
    def trace(first):
        return "timestamp,value\n" + "".join(
            f"2014-02-14 14:{m}:00,{m}\n" for m in range(first, first + 15, 5)
        )

    serve("NABCPU", [trace(first).encode() for first in (30, 27, 28)], rows=2)
    assert load("NABCPU", tmp_path, download=True).to_numpy().tolist() == [[30, 32, 33], [35, 37, 38]]


def test_pems_is_its_flow_cut_to_length_and_a_wrong_shape_is_refused(tmp_path, monkeypatch):
    data = np.random.default_rng(0).random((12, 3, 2))
    np.savez(tmp_path / "PEMS08.npz", data=data)
    with pytest.raises(
        ValueError, match=r"has 12 rows of 3 channels\. PEMS08 should have 17,856 rows of 170"
    ):
        load("PEMS08", tmp_path)
    monkeypatch.setitem(SOURCES, "PEMS08", SOURCES["PEMS08"]._replace(rows=10, channels=3))
    assert np.array_equal(load("PEMS08", tmp_path), data[:10, :, 0])


@pytest.mark.parametrize(("name", "shape"), [("VIX", (9165, 1)), ("Traffic20", (17544, 20))])
def test_real_files_have_the_papers_shapes(name, shape, public_data):
    assert load(name, public_data).shape == shape


def results_of(folder, errors):
    for run, by_seed in errors.items():
        for seed, mse in enumerate(by_seed):
            add_record(folder, replace(run, seed=seed), {"test_mse": mse})
    return Results(folder)


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ([0.9, 1.82, 2.67], "holds"),  # only when paired: the seeds differ by far more than the variants
        ([1.1, 2.21, 3.28], "does not hold"),
        ([0.9, 1.98, 2.9], "within noise"),
        ([0.1], "one seed"),
        ([], "not run"),
    ],
)
def test_verdicts(tmp_path, ours, verdict):
    results = results_of(tmp_path, {A.on("ILI"): ours, B.on("ILI"): [1, 2, 3]})
    claim = Claim("A wins", [(A.on("ILI"), B.on("ILI"))])
    assert judge(claim, results).verdict == verdict
    assert ("A wins" in tables.verdicts_table(results, [claim])) == ("hold" in verdict)


def test_a_finding_is_a_t_interval_over_the_seeds_that_have_every_run(tmp_path):
    results = results_of(tmp_path, {A.on("ILI"): [1, 4, 50], A.on("VIX"): [2, 8]})
    found = judge(Claim("", [(A.on("ILI"), 1.0), (A.on("VIX"), 2.0)]), results)  # ratios of 1 and 4
    assert (found.seeds, found.ratio) == (2, pytest.approx(2))
    assert stdtr(1, np.log(np.array(found.interval) / 2) / np.log(2)) == pytest.approx([0.025, 0.975])
    assert tables.spread(results, A.on("VIX")) == "5.000 ± 4.243"


def test_a_setting_is_chosen_by_the_named_figure_over_the_seeds_that_all_have(tmp_path):
    results, runs = Results(tmp_path), [A.on("ILI"), B.on("ILI")]
    results[A.on("ILI")] = {"validation_mse": 1, "test_mse": 9}
    results[A.on("ILI", seed=1)] = {"validation_mse": 50}
    assert lowest(results, runs, "validation_mse") is None
    results[B.on("ILI")] = {"validation_mse": 2, "test_mse": 1}
    assert lowest(results, runs, "validation_mse") == A.on("ILI")


def test_the_pages_are_current():
    results = Results()
    for path in page.PAGES:
        assert path.read_text("utf-8") == page.filled(path, results), (
            "run `python -m benchmarks.papers report`"
        )
    for name in FIGURES:
        assert f"(figures/{name}.png)" in page.FULL_RESULTS.read_text("utf-8")
        assert (page.FULL_RESULTS.parent / "figures" / f"{name}.png").exists()


def test_a_page_without_results_claims_nothing(tmp_path):
    lines = [line for path in page.PAGES for line in page.filled(path, Results(tmp_path)).splitlines()]
    assert not [line for line in lines if line.endswith(("holds |", "hold |", "noise |"))]


def test_full_size_runs_and_their_report_stay_in_a_folder_of_their_own(tmp_path, monkeypatch, capsys):
    def perform(_, setup):
        return {"test_mse": 1.0, "test_mae": 7.125 if setup.full_size else 1.0}

    monkeypatch.setitem(EXPERIMENTS, "moe", replace(EXPERIMENTS["moe"], perform=perform))
    committed, mine = page.FULL_RESULTS.read_bytes(), ["--results", str(tmp_path)]
    assert main(["run", "moe", "--sets", "ILI", "--seeds", "0", "--full-size", *mine]) == 0
    assert main(["report", *mine]) == 1
    assert "no results" in capsys.readouterr().err
    assert main(["report", "--full-size", *mine]) == 0
    assert "| MoE, top-1 | 1 | 1.000 | 7.125 |" in (tmp_path / "full-size/report.md").read_text("utf-8")
    assert page.FULL_RESULTS.read_bytes() == committed
    assert {path.stem for path in (tmp_path / "full-size/figures").iterdir()} == set(FIGURES)
