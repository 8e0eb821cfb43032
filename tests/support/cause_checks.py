"""What holds for the programs of the causes' pages, whether run or read from stored traces."""

from cause_near_misses import CLEAN
from cause_pages import Program, bisect_in, marked_lines, read_page, run_source, with_marked_lines
from helpers import run_json
from schema_checks import assert_valid

# Their pages mark the line to change, which is not where the failure shows.
MENDED_BEFORE_THE_STEP = {
    "divergence",
    "exploding-gradient",
    "learning-rate-jump",
    "nonfinite-state",
    "stale-second-moment",
}


# Every other example must have its place confirmed by replay, and its fix verified.
PLACE_CANNOT_BE_TRIED = {
    "attention-logit-growth": "the growth lies in earlier steps",
    "divergence": "the growth lies in earlier steps",
    "kernel-mismatch": "the replay has neither the kernel nor the compiler",
}
FIX_CANNOT_BE_TRIED = PLACE_CANNOT_BE_TRIED | {
    "custom-gradient": "only the author knows a better formula",
    "exploding-gradient": "it takes other weights or another architecture",
    "index-out-of-range": "only the data can tell the right index",
    "infeasible-alignment": "it takes other data",
    "label-out-of-range": "four labels are too few to show that they count from 1",
    "learning-rate-jump": "one step cannot show what a remedy does to a run",
    "nonfinite-input": "it takes other data",
    "nonfinite-state": "it takes other state",
    "outlier-rows": "one step cannot show what a remedy does to a run",
    "overflow": "it takes another formula or other data",
    "prod-gradient-at-zero": "only the author knows a better formula",
    "stale-second-moment": "one step cannot show what a remedy does to a run",
    "unknown": "there is no cause to mend",
}


def assert_diagnosed(program, outcome):
    assert_valid(outcome.report, "report", "bisect")
    if program.cause is not CLEAN:
        assert outcome.causes == [program.cause], outcome.error or outcome.text
        assert outcome.status == 1
        return
    assert outcome.error is None
    # `watch` writes no trace of a healthy run, but `record` must have.
    if "nanhunt.record" in program.source:
        assert outcome.report["ops"]["total"] > 0
    assert (outcome.status, outcome.report["verdict"]) == (0, "clean"), outcome.text


def assert_example_is_explained(cause, outcome, source, has_stopgap=False, untried_because=""):
    (finding,) = outcome.report["findings"]
    if cause not in MENDED_BEFORE_THE_STEP:
        assert finding["location"]["line"] in marked_lines(source)
    if untried_because:
        assert finding["reason"] == untried_because
    if has_stopgap:
        assert finding["stopgap"]["verified"] is True
    for proof, key, is_untried in (
        (finding, "confirmed", cause in PLACE_CANNOT_BE_TRIED or untried_because),
        (
            finding["fix"],
            "verified",
            cause in FIX_CANNOT_BE_TRIED or untried_because or has_stopgap,
        ),
    ):
        assert proof[key] is (None if is_untried else True), outcome.text
        assert bool(proof["reason"]) == bool(is_untried)


def assert_example_is_diagnosed(cause, example, folder):
    """For TensorFlow and JAX."""
    outcome = bisect_in(folder, error=run_source(example.source, folder))
    if example.page_says:
        assert example.page_says in " ".join(read_page(cause).text.split())
        assert_diagnosed(Program(example.source, example.instead), outcome)
        return
    assert_diagnosed(Program(example.source, cause), outcome)
    assert_example_is_explained(
        cause, outcome, example.source, example.has_stopgap, example.untried_because
    )


def assert_fix_cures(cause, example, framework, folder):
    source = with_marked_lines(example.source, read_page(cause).fixes[framework])
    assert_diagnosed(Program(source, CLEAN), bisect_in(folder, error=run_source(source, folder)))


def assert_reports_are_valid(outcome):
    trace = outcome.folder / outcome.report["trace"]
    assert_valid(run_json("bisect", trace, "--no-replay"), "report", "bisect")
    assert_valid(run_json("replay", trace), "report", "replay")
    assert_valid(run_json("show", trace), "report", "show")
    op = outcome.report["findings"][0]["op"]
    assert_valid(run_json("show", trace, "--op", op["index"]), "report", "show_op")
