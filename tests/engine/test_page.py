"""The HTML page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from diff_traces import write_step
from helpers import first_finding
from nanhunt import runlog
from run_logs import bad, line, write_log
from simulated_runs import simulate
from small_traces import BAD_LOSS, DEMO, nanhunt, write_chain, write_healthy
from text_traces import write_log_of_zero, write_with_text_everywhere

ROWS = "#op-rows .row"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need Chromium; tools/system_packages.sh installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a trace's page offline. The test fails if the page logs an error or asks for a file."""
    context = browser.new_context(offline=True, viewport={"width": 1200, "height": 900})
    page = context.new_page()
    page.set_default_timeout(120_000)
    file = tmp_path / "report.html"
    problems = []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("dialog", problems.append)
    page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))

    def open_it(trace, *options, command="bisect"):
        assert nanhunt(command, trace, "--format", "html", "-o", file, *options).returncode < 2
        page.goto(file.as_uri())
        return page

    yield open_it
    context.close()
    assert problems == []


def op_numbers(page):
    return [int(text) for text in page.locator(f"{ROWS} > :first-child").all_text_contents()]


def test_page_shows_the_finding_and_leads_to_its_op(open_report):
    finding, page = first_finding(DEMO), open_report(DEMO)
    assert page.inner_text(".finding .cause") == "unsafe-where"
    assert page.inner_text(".excerpt.primary pre") == finding["location"]["code"]
    assert page.inner_text(".excerpt.primary mark").startswith("torch.sqrt(")
    assert finding["fix"]["summary"] in page.inner_text(".fix.verified")
    assert finding["op"]["name"] in page.inner_text(".path .birth")
    assert page.inner_text(".path .symptom") == finding["symptom"]
    assert page.text_content("#magnitudes .alarm") == f"op {finding['op']['index']}"

    page.locator(".path a").last.click()
    assert page.inner_text(".row.chosen > :first-child") == str(finding["path"][-1]["index"])
    page.check("#only-bad")
    assert 0 < page.locator(f"{ROWS}.bad").count() == page.locator(ROWS).count()


def test_page_of_two_runs_has_them_side_by_side_and_the_error_along_the_step(open_report, tmp_path):
    pair = [write_step(tmp_path / f"{n}.json", shift=n / 100) for n in (1, 2)]
    page = open_report(*pair, command="diff")
    assert page.inner_text(".verdict") == "different"
    left, right = page.locator(".side").all()
    assert "constant 0.01 " in left.inner_text() and "constant 0.02 " in right.inner_text()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    errors = [float(cell) for cell in page.locator("#aligned td:last-child").all_text_contents()]
    assert errors[0] == 0 and errors[1:] == pytest.approx([0.0029, 0.01], rel=0.05)
    assert page.inner_text("#aligned .first td").startswith("1 add")
    assert page.get_attribute("#errors .dots", "d").count("M") == 3
    assert page.text_content("#errors .alarm") == "first difference"


@pytest.mark.full
def test_page_follows_the_colour_scheme_and_fits_a_phone(open_report):
    def brightness(part):
        colour = page.evaluate(f"getComputedStyle(document.body).{part}")
        return sum(int(channel) for channel in colour[4:-1].split(",")) / 3

    page = open_report(DEMO)
    assert brightness("backgroundColor") - brightness("color") > 150
    page.emulate_media(color_scheme="dark")
    assert brightness("color") - brightness("backgroundColor") > 150
    page.set_viewport_size({"width": 400, "height": 800})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.full
def test_map_and_history_show_the_traces_numbers(open_report, tmp_path):
    history = [{"step": step, "loss": 10.0**step, "gradient_norm": step} for step in range(5)]
    trace = write_log_of_zero(tmp_path / "t.json", step=5, history=history, batch=[1, 0, 2, -1])
    page = open_report(trace)
    cells = page.locator("[data-map] rect").evaluate_all("all => all.map(r => r.classList[0])")
    assert cells == ["finite", "neginf", "finite", "nan"]
    loss, norm = page.locator("#history figure").all()
    assert "1e4" in loss.text_content() and "step 5" in norm.text_content()
    assert loss.locator("path.values").get_attribute("d").count("L") == 4


@pytest.mark.full
def test_magnitudes_are_drawn_against_the_limit_of_the_type(open_report, path):
    page = open_report(write_chain(path, [2.4], ["exp", "exp"], "float16"))
    assert page.inner_text(".verdict") == "clean"
    assert "float16 65504" in page.inner_text("#magnitudes .legend")
    heights = "path => [path.getBBox().y, path.getBBox().y + path.getBBox().height]"
    largest, smallest = page.locator("#magnitudes path.values").evaluate(heights)
    limit, _ = page.locator("#magnitudes path.limit").evaluate(heights)
    assert 0 < largest - limit < 2 < smallest - limit


@pytest.mark.full
def test_page_needs_no_replay(open_report, path):
    assert open_report(DEMO, "--no-replay").locator("#magnitudes svg").count() == 1
    assert op_numbers(open_report(write_healthy(path), "--no-replay")) == [0]


@pytest.mark.full
def test_table_of_100000_ops_holds_only_the_rows_in_view(open_report, path):
    count = 100_000
    page = open_report(write_chain(path, [0], ["neg"] * (count - 1) + ["log"], symptom=BAD_LOSS))
    assert page.inner_text("#matches") == f"{count} of {count} ops"
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    assert op_numbers(page)[-1] == count - 1

    page.evaluate("document.getElementById('op-window').scrollTop = 24 * 50000")
    page.wait_for_selector(f"{ROWS} > :first-child:text-is('50000')")
    for query, expected in [("LOG forward", count - 1), ("train.py:77777", 77776), ("123", 123)]:
        page.fill("#search", query)
        assert op_numbers(page) == [expected]


@pytest.mark.full
def test_text_from_the_trace_adds_no_element(open_report, tmp_path):
    def tags():
        return page.evaluate("[...document.querySelectorAll('*')].map(node => node.tagName)")

    page = open_report(write_with_text_everywhere(tmp_path / "t.json", "plain"))
    plain = tags()
    text = "\"'><!--<script></script><script>alert(1)</script><img src=x onerror=alert(1)>&lt;"
    open_report(write_with_text_everywhere(tmp_path / "t.json", text))
    assert tags() == plain
    assert page.text_content(".excerpt pre") == text
    assert page.text_content(f"{ROWS} > :nth-child(2)") == text


def test_history_page_shows_a_spike_of_one_step_and_what_moved(open_report, tmp_path):
    def change(step, facts):
        facts["loss"] = 77 if step == 4001 else facts["loss"]
        facts["gradient_norms"]["layers.2.bias"] *= 50 if step in (4000, 4001) else 1

    simulate(tmp_path / "run", range(6000), change)
    runlog.close_all()
    page = open_report(tmp_path / "run", command="history")
    assert page.inner_text(".state") == "6000 steps checked; it has ended"
    assert page.inner_text(".events .moved").startswith("`layers.2.bias` moved first")
    titles = page.locator(".timeline figcaption").all_text_contents()
    assert titles == ["Loss", "Gradient norm", "Learning rate"]
    assert page.locator(".lead-up .legend").first.inner_text() == "layers.2.bias"

    loss = page.locator(".timeline figure").first
    top = loss.locator("path.values").evaluate("path => path.getBBox().y")
    assert top == pytest.approx(float(loss.locator(".grid").last.get_attribute("y1")), abs=1)
    loss.locator("svg").hover(
        position={"x": float(loss.locator(".born").get_attribute("x1")), "y": 50}
    )
    assert loss.locator(".readout").inner_text() == "step 4001 · 77"
    page.set_viewport_size({"width": 400, "height": 800})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.full
def test_history_page_draws_each_rank_and_adds_no_element_from_the_log(open_report, tmp_path):
    text = "</script><img src=x onerror=alert(1)>"
    lines = []
    for rank in range(8):
        own = {"process": str(rank), "rank": rank}
        norms = {"of": "weights", "steps": [0, 1, 2], "norms": {text: [1, 1, 1e9]}}
        lines += [
            line("watch", name=text, **own),
            line("history", step=2, loss=[2, 1, 1, 1, 0, "nan" if rank == 7 else 1], **own),
            line("norms", step=2, **norms, **own),
            bad("failure", 2, message=text, **own),
        ]
    page = open_report(write_log(tmp_path, lines), command="history")
    assert page.locator("img").count() == 0
    assert page.locator(".timeline path.values").count() == 8
    assert page.locator(".timeline .key").all_text_contents()[::6] == ["rank 7", "2 more"]
    assert page.locator(".lead-up .legend").first.text_content() == text
