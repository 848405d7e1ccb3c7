"""The report in a real browser, opened as a file with the network off."""

import math
import re
import shutil

import pytest
from reports import group, report, rewards, sample, write_run

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

HOSTILE = (
    "</script><script>document.title = 'ran'</script><!--<script></style>"
    "<img src=x onerror=\"document.title = 'ran'\">$script ${data} &amp; \u2028"
)
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium or Chrome on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        launched = driver.chromium.launch(executable_path=program, args=flags)
        yield launched
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The test fails if the page throws, complains or fetches anything."""
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 900})
    context.set_default_timeout(PATIENCE_MS)
    page, address = context.new_page(), (tmp_path / "page.html").as_uri()
    page.troubles = []
    page.on("pageerror", lambda error: page.troubles.append(error.message))
    page.on("console", lambda message: page.troubles.append(message.text))
    page.on("request", lambda x: x.url == address or page.troubles.append(x.url))

    def open_report(*runs):
        report(tmp_path / "page.html", *runs)
        page.goto(address)
        page.wait_for_selector("main[aria-busy=false]")
        return page

    yield open_report
    context.close()
    assert page.troubles == []


def chart(page, metric="train/reward"):
    return page.locator(f'#headline [data-metric="{metric}"]')


def test_fault_text_of_models_and_users_stays_text(show, tmp_path):
    texts = [sample(HOSTILE + "\ud800", math.nan, -math.inf, finish_reason=HOSTILE)]
    texts += [sample(reward=None, parts=["", HOSTILE, HOSTILE, HOSTILE])]
    recipe = {HOSTILE: HOSTILE, "gates": {HOSTILE: f"{HOSTILE!r} in data"}}
    rows = [{"step": 1, "train/reward": math.nan, HOSTILE: 1, "__proto__": 2}]
    groups = [group(1, HOSTILE, texts, answer=HOSTILE)]
    page = show(write_run(tmp_path / "<img src=x>", rows, groups, recipe))
    page.check("#all-keys")
    page.fill("#metric-filter", "script")
    page.fill("#search", "<img src=x")

    assert page.title() == "<img src=x> · Samestep"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 3)
    shown = page.eval_on_selector_all("#group pre", "x => x.map(y => y.textContent.toWellFormed())")
    assert sorted(shown) == [HOSTILE] * 4 + [HOSTILE + "\ufffd"]
    for part in ("#keys", "#verdicts", "#families"):
        assert "<img src=x onerror" in page.text_content(part)
    assert re.search(r"NaN.*-∞", page.text_content("#group"))
    page.evaluate("scrollTo(0, 0)")
    expect(chart(page)).to_contain_text("1 not finite")


def test_the_policy_stops_markup_that_got_in_all_the_same(browser, tmp_path):
    path = report(tmp_path / "page.html", write_run(tmp_path / "run"))
    path.write_text(path.read_text().replace("</main>", "</main><script>ran = true</script>"))
    page = browser.new_page(offline=True)
    page.goto(path.as_uri())
    page.wait_for_selector("main[aria-busy=false]")
    assert page.evaluate("typeof ran") == "undefined"
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>markup</b>'")
    page.close()


def test_runs_are_compared(show, tmp_path):
    def run(name, lr, last):
        recipe = {"policy": {"lr": lr}, "logger": {"log_dir": name}, "grpo": {"seed": 1}}
        recipe["gates"] = {"learns": 'data["train/reward"]["2"] > 0.5'}
        times = {"total_step_time": 4, "generation": 3, "policy_training": 1}
        more = {f"timing/train/{x}": y for x, y in times.items()} | {"train/max_logprob_gap": 0}
        return write_run(tmp_path / name, [row | more for row in rewards(0, last)], (), recipe)

    page = show(run("slow", 0.1, 0.25), run("fast", 0.2, 0.75))
    expect(page.locator("#keys td")).to_have_text(["policy.lr", "0.1", "0.2"])
    expect(page.locator("#verdicts .badge")).to_have_text(["Fail", "Pass"])
    expect(chart(page).locator(".readout > span")).to_have_text(["0.25", "0.75"])
    expect(chart(page, "train/max_logprob_gap")).to_contain_text("exactly 0")
    expect(page.locator(".legend div")).to_have_text(["Sampling75% / 75%", "Training25% / 25%"])
    page.get_by_role("checkbox", name="slow").uncheck()
    expect(chart(page).locator(".readout > span")).to_have_text(["0.75"])


def test_one_spike_in_100000_steps_is_drawn_and_reached_by_keyboard(show, tmp_path):
    values = [0.25] * 100_000
    values[99_997] = 3.5
    groups = [group(step, f"asked at {step}") for step in (1, 99_990, 100_000)]
    page = show(write_run(tmp_path / "run", rewards(*values), groups))
    plot = chart(page).locator(".plot")
    expect(chart(page).locator(".readout")).to_have_text("0.25")
    top_is_inked = """canvas => canvas.getContext("2d").getImageData(canvas.width - 12, 16, 8, 1)
        .data.some((byte, i, bytes) => i % 4 == 2 && byte > bytes[i - 2] + 100)"""
    assert plot.locator("canvas").evaluate(top_is_inked)

    for key in ("End", "ArrowLeft", "ArrowLeft", "+"):
        plot.press(key)
    expect(plot.locator(".tip b")).to_have_text(["step 99,998", "3.5"])
    expect(page.locator("#zoom-out")).to_contain_text("Steps 50,000 to")
    for key in ("Escape", "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowLeft", "Enter"):
        plot.press(key)
    expect(page.locator("#zoom-out")).to_be_hidden()
    expect(page.locator(".prompt pre")).to_have_text("asked at 99990")


def test_the_pointer_reads_values_and_zooms(show, tmp_path):
    page = show(write_run(tmp_path / "run", rewards(*range(10, 110, 10))))
    plot = chart(page).locator(".plot")
    expect(chart(page).locator(".readout")).to_have_text("100")
    plot.hover(position={"x": 2, "y": 50})
    expect(plot.locator(".tip b")).to_have_text(["step 1", "10"])
    page.mouse.down()
    plot.hover()
    page.mouse.up()
    expect(page.locator("#zoom-out")).to_contain_text("Steps 1 to 5")


def test_rollouts_are_browsed_by_step_group_and_text(show, tmp_path, monkeypatch):
    monkeypatch.setattr("samestep._logs.report.render.ROLLOUT_BYTES", 5000)
    episode = sample(parts=["", "call", "result", "done", ""], turns=[[0, 1], [2, 3]])
    groups = [
        group(1, "equal", [sample(), sample()]),
        group(1, "unequal", [sample("no", 0, -1), episode]),
        group(2, "later"),
        group(2, "too long " * 1000),
    ]
    page = show(write_run(tmp_path / "run", groups=groups))
    expect(page.locator("#kept")).to_contain_text("3 of 4 logged groups")
    expect(page.locator(".prompt pre")).to_have_text("later")
    page.press("#scrubber", "ArrowLeft")
    expect(page.locator("#group td:nth-child(2)")).to_have_text(["+0.5", "-1"])
    expect(page.locator(".turn")).to_have_text(
        ["Policy, turn 1call", "Environmentresult", "Policy, turn 2done"]
    )
    page.locator("#groups button").last.press("ArrowUp")
    expect(page.locator("#group td").first).to_have_text("1 \N{MULTIPLICATION SIGN}2")
    page.check("#mixed")
    expect(page.locator(".snippet")).to_have_text(["unequal"])
    page.fill("#search", "RESU")
    expect(page.locator("mark")).to_have_text(["resu"])
    page.fill("#search", "(")
    expect(page.locator("#group")).to_have_text("No group to show.")


def test_reward_functions_are_shown_apart_and_their_sum_is_no_accuracy(show, tmp_path):
    row = {"step": 1, "validation/accuracy": 1.125, "validation/pass_k": 1}
    row |= {"train/reward/correct": 0.125, "train/reward/tidy": 1}
    groups = [group(1, samples=[sample(scores={"correct": 0, "tidy": 1})])]
    page = show(write_run(tmp_path / "run", [row], groups))
    expect(chart(page, "train/reward/correct").locator(".readout")).to_have_text("0.125")
    expect(page.locator("#group td").first.locator("div")).to_have_text(["correct 0", "tidy 1"])
    assert not re.search("accuracy|pass_k", page.text_content("main"), re.IGNORECASE)


def test_the_theme_follows_the_system_until_it_is_switched(show, tmp_path):
    page = show(write_run(tmp_path / "run"))
    page.emulate_media(color_scheme="dark")
    expect(page.locator("header")).to_have_css("background-color", "rgb(22, 27, 34)")
    page.click("#theme")
    expect(page.locator("header")).to_have_css("background-color", "rgb(255, 255, 255)")
