"""The HTML pages, in headless Chromium."""

import contextlib
import json
import re
import shutil

import pytest

from kernelkiln import trace
from kernelkiln.trace._report import _page

from .samples import kernel, launched, load, needs_shared, op, recorded, step
from .test_analyses import TWO_STEPS, write_ranks

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@contextlib.contextmanager
def opened(browser, path):
    """The page, which must log nothing and request nothing but itself."""
    page = browser.new_page(viewport={"width": 1280, "height": 2400})
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert (problems, requests) == ([], [path.as_uri()])


def first_column(page, section):
    return page.locator(f"#{section} td:first-child").all_text_contents()


@needs_shared
def test_one_rank(browser, tmp_path):
    trace.load(recorded("llama_train_eager")).report(tmp_path / "report.html")
    with opened(browser, tmp_path / "report.html") as page:
        assert page.text_content("h1") == "compute-bound"
        order = page.eval_on_selector_all("section", "all => all.map(one => one.id)")
        assert order[:6] == [
            "findings",
            "breakdown",
            "timeline",
            "roofline",
            "kernels",
            "operators",
        ]
        assert "Fuse cross entropy" in page.inner_text("#findings")
        assert page.locator("#roofline circle").count() > 20

        page.fill("#kernels input", "softmax")
        assert [name[:20] for name in first_column(page, "kernels")] == [
            "cunn_SoftMaxBackward",
            "cunn_SoftMaxForward<",
        ]
        for _ in range(2):
            page.click("#kernels th:has-text('Mean') button")
        assert first_column(page, "kernels")[0].startswith("cunn_SoftMaxForward")


def test_the_timeline_zooms_pans_and_names_what_is_under_the_pointer(browser, tmp_path):
    load(tmp_path, TWO_STEPS).report(tmp_path / "report.html")
    with opened(browser, tmp_path / "report.html") as page:
        canvas = page.locator("canvas")
        box = canvas.bounding_box()
        canvas.hover(position={"x": 170 + 0.4 * (box["width"] - 170), "y": box["height"] - 10})
        assert page.inner_text("#tip") == "ncclDevKernel_AllReduce_Sum_bf16_RING_LL\n70 µs at 50 µs"
        whole = canvas.screenshot()
        page.click("text=Zoom in")
        assert page.inner_text("#range").startswith("66.7 µs from 66.6")
        assert canvas.screenshot() != whole
        canvas.drag_to(
            canvas, source_position={"x": 900, "y": 9}, target_position={"x": 400, "y": 9}
        )
        assert float(page.inner_text("#range").split()[3]) > 90
        page.click("text=Reset")
        assert page.inner_text("#range") == "200 µs from 0 µs"


def test_several_ranks(browser, tmp_path):
    write_ranks(tmp_path, [0, 20, 500]).report(tmp_path / "report.html")
    with opened(browser, tmp_path / "report.html") as page:
        assert "Rank 2 holds up the others" in page.text_content("#findings")
        steps = page.locator("#breakdown .bars").last
        assert steps.locator(".communication").first.text_content() == "60%"
        page.select_option("#breakdown select", "Rank 2, device 0")
        assert steps.locator(".communication").first.text_content() == "10%"


def test_a_diff(browser, tmp_path):
    def side(name, time):
        (tmp_path / name).mkdir()
        return load(tmp_path / name, [step(1, 1, time + 20), *launched(name, 2, 9, time)])

    trace.diff(side("old", 180), side("new", 130), output=tmp_path / "diff.html")
    with opened(browser, tmp_path / "diff.html") as page:
        assert page.text_content("h1") == "25.0% less time"
        assert first_column(page, "kernels") == ["old", "new"]


@pytest.mark.parametrize(
    "events", [[op("aten::mm", 1, 5)], [kernel("k", 1, 0)]], ids=["host", "device"]
)
def test_a_bare_trace_gives_what_it_can(browser, tmp_path, events):
    load(tmp_path, events).report(tmp_path / "report.html")
    with opened(browser, tmp_path / "report.html") as page:
        assert "schedule=" in page.inner_text("#notes")


def test_names_stay_text(browser, tmp_path):
    name = "</script><!--<img src=x onerror=console.log(1)><b id=injected>&amp;\u2028"
    events = [op(name, 1, 9000), *launched(name, 2, 5, 1), *launched(name, 8000, 8005, 1)]
    loaded = load(tmp_path, events, {"deviceProperties": [{"id": 0, "name": name}]})
    loaded.report(tmp_path / "report.html")
    trace.diff(loaded, loaded, output=tmp_path / "diff.html")
    for file in ("report.html", "diff.html"):
        with opened(browser, tmp_path / file) as page:
            assert first_column(page, "kernels") == first_column(page, "operators")[:1] == [name]
            assert page.locator("img, #injected").count() == 0


def test_a_long_timeline_is_thinned_without_losing_events(tmp_path, monkeypatch):
    monkeypatch.setattr(_page, "_TIMELINE_SLICES", 100)
    events = [kernel("short", 1 + 2 * n, 1) for n in range(3000)] + [kernel("long", 7000, 3000)]
    load(tmp_path, events).report(tmp_path / "report.html")
    text = re.search('id="data">(.*?)</script>', (tmp_path / "report.html").read_text("utf-8"))[1]
    (timeline,) = json.loads(text)["timelines"]
    (lane,) = timeline["lanes"]
    assert 50 < len(lane["count"]) <= 100
    assert sum(lane["count"]) == 3001
    assert (timeline["names"][lane["name"][-1]], lane["length"][-1]) == ("long", 3_000_000)
