import json

import pytest


@pytest.fixture
def result(store):
    def result(where, config="", rate=100.0, noise=0.5, loss=lambda step: 10 / step, **changes):
        fields = {
            "versions": {"jax": "1", "ray": "2"},
            "throughput": rate and {"steps_per_second": rate, "noise": noise},
            "compiles": 0,
            "cache_hits": 4,
        }
        rows = [{"step": step, "loss": loss(step)} for step in range(1, 101)]
        store(where, config, rows, **fields | changes)

    return result


@pytest.mark.parametrize(
    ("changes", "options", "status", "text"),
    [
        ({}, [], 0, "identical"),
        ({"versions": {"jax": "3", "ray": "2"}}, [], 0, "jax          1 -> 3\nCase"),
        ({"rate": 97.0}, [], 0, "-3.0%, noise 1.4%"),
        ({"rate": 150.0}, [], 0, "+50.0%"),
        ({"rate": 90.0}, [], 1, "-10.0%, noise 1.4%  REGRESSION"),
        ({"rate": 90.0}, ["--threshold", "15"], 0, "-10.0%"),
        ({"rate": 90.0, "noise": 8.0}, [], 0, "too noisy to tell"),
        ({"loss": lambda step: 10.001 / step}, [], 0, "drift 0.01%"),
        ({"loss": lambda step: 10.5 / step}, [], 1, "drift 5%"),
        ({"loss": lambda step: 10.5 / step}, ["--drift", "6%"], 0, "drift 5%"),
        ({"loss": lambda step: "NaN" if step == 7 else 10 / step}, [], 1, "nan at step 7"),
        ({"loss": lambda step: None}, [], 1, "not logged"),
        ({"compiles": 1, "cache_hits": 3}, [], 1, "1 hits lost  REGRESSION"),
        ({"compiles": 1, "cache_hits": 3}, ["--allow-cold-cache"], 0, "1 hits lost\n"),
        ({"status": "failed", "error": "boom"}, [], 1, "ok -> failed  boom"),
        ({"config": "params: {lr: 2}"}, [], 0, "params.lr: none -> 2"),
    ],
)
def test_compare_gates(cli, result, changes, options, status, text):
    result("a")
    result("b", **changes)
    outcome = cli("compare", "a", "b", *options)
    assert text in outcome.stdout
    assert outcome.exit_code == status


def test_cases_pair_by_config_and_a_missing_one_is_a_regression(cli, result):
    result("a", "params: {n: 1}", rate=1000.0)
    result("a", "params: {n: 2}")
    result("b", "params: {n: 2}")
    outcome = cli("compare", "a", "b", "--json")
    regressions = [f for f in json.loads(outcome.stdout)["findings"] if f["regression"]]
    assert [(f["case"], f["text"]) for f in regressions] == [("default", "missing")]
    assert outcome.exit_code == 1


def test_without_logged_steps_the_programs_own_times_decide(cli, result):
    for where, seconds in (("a", 0.010), ("b", 0.020)):
        program = {"calls": 100, "p50": seconds, "p90": 1.1 * seconds}
        result(where, rate=None, programs={"copy": program})
    outcome = cli("compare", "a", "b")
    assert "calls/s: -50.0%" in outcome.stdout
    assert outcome.exit_code == 1


def test_nothing_to_compare_is_no_pass(cli, result):
    result("a", status="failed")
    result("b")
    assert cli("compare", "a", "b").exit_code == 2
    assert cli("compare", "b", "missing").exit_code == 2


def test_a_misspelt_metric_is_no_pass(cli, result):
    result("a")
    outcome = cli("compare", "a", "a", "--metric", "los")
    assert (outcome.exit_code, "Did you mean 'loss'" in outcome.output) == (2, True)
