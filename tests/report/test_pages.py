"""The published pages in Chromium. Every test also fails on a console error or an outside request."""

import contextlib
import functools
import http.server
import shutil
import threading
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.report import showcase as s
from tests.report.browser import chromium

pytestmark = pytest.mark.xdist_group("report")
expect.set_options(timeout=30_000)

SLOWED = "benchmark.html#" + urlencode({"name": s.TIME, "shape": s.SHAPE, "card": s.CARD})
PAGES = ["index.html", SLOWED, "changes.html", "compare.html", "roofline.html", "classic.html"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


class Visit:
    def __init__(self, context, root):
        self.root, self.errors, self.outside = root, [], []
        context.route(lambda url: not url.startswith(root), self._block)
        self.page = context.new_page()
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))

    def _block(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def open(self, address):
        self.page.goto(self.root + address)
        return self.settle()

    def settle(self):
        if any(name in self.page.url for name in ("benchmark.html", "compare.html", "roofline.html")):
            self.page.wait_for_function("document.body?.dataset.shown === location.hash")
        return self.page

    def traces(self, chart):
        self.settle()
        return {
            trace.get("name"): trace for trace in self.page.locator(chart).evaluate("chart => chart.data")
        }

    def rows(self, within):
        self.settle()
        script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
        return self.page.locator(f"{within} tbody tr").evaluate_all(script)


@pytest.fixture
def visit(browser, showcase):
    visits = []
    with contextlib.ExitStack() as contexts:

        def start(root=None, **options):
            root = root or f"{showcase.html.as_uri()}/"
            visits.append(Visit(contexts.enter_context(browser.new_context(**options)), root))
            return visits[-1]

        yield start
    assert [(done.errors, done.outside) for done in visits] == [([], [])] * len(visits)


def test_the_overview_needs_no_javascript(visit, showcase):
    visitor = visit(java_script_enabled=False)
    page = visitor.open("index.html")
    card = page.locator(".card", has=page.get_by_role("heading", name=s.CARD))
    cells = [row.locator("th, td").all_inner_texts() for row in card.locator("tbody tr:not(.group)").all()]
    assert [row[:7] for row in cells] == [
        ["flaky", "", "failed", "", "", "", ""],
        ["unused", "", "never measured", "", "", "", ""],
        ["forward", s.SHAPE, "12.5 µs", "2.00× <u>compiled</u>", "80%", "1 MiB", "0.00125"],
        ["forward", "n=2", "40 µs", "0.62× <u>compiled</u>", "50%", "3 MiB", "0"],
        ["forward", "n=2", "50 µs", "0.50× <u>compiled</u>", "60%", "", ""],
    ]
    assert card.locator(".spark polyline").count() == 4

    failure, regression, platform = page.locator("#attention li").all_inner_texts()
    assert s.FLAKY in failure and "RuntimeError: <out> of memory" in failure
    assert "+25.0%" in regression and s.SUBJECT in regression and "in the 3 commits up to" in regression
    assert "Platform" in platform and "triton 3.6 → 3.7" in platform
    assert page.locator("#attention").bounding_box()["y"] < page.locator(".card").first.bounding_box()["y"]
    assert f"{showcase.commits[s.DAMAGED][:8]}-env.json" in page.inner_text("#damaged")
    assert f"{showcase.commits[s.STRAY][:8]}-env.json" in page.inner_text("#strays")
    assert "on no branch" in page.inner_text("#strays")


def test_the_history_has_values_bands_peers_steps_and_commits(visit):
    visitor = visit()
    page = visitor.open(SLOWED)
    traces = visitor.traces("#history")
    assert traces["measured"]["y"] == pytest.approx([10] * 5 + [12.5] * 8)
    assert traces["99% interval"]["y"] == pytest.approx([10.1] * 5 + [12.625] * 8)
    assert traces["eager"]["y"] == pytest.approx([60] * 13)
    assert traces["new card or software"]["text"] == ["triton 3.6 → 3.7"]
    assert page.locator("#history .annotation-text").all_text_contents() == ["+25.0%"]
    assert "<u>compiled</u>" in page.locator("#history .legendtext").all_text_contents()
    assert "registers 32 → 168" in page.inner_text("#steps")
    assert page.inner_text("#source") == "def time_forward(self): return '<b>'"
    assert visitor.traces("#scaling")["measured"]["x"] == [2e7, 4e7]
    assert visitor.traces("#scaling")["roofline"]["y"] == pytest.approx([10, 20])
    assert visitor.rows("#shapes")[0] == [s.SHAPE, "12.5 µs", "60 µs", "25 µs", "2.00×", "80%"]

    page.locator("#history .scatterlayer .trace").first.locator(".point").nth(5).hover(force=True)
    label = page.locator("#history .hovertext")
    expect(label).to_contain_text("Ada, 2023-11-15 05:13")
    assert s.SUBJECT in " ".join(label.locator(".line").all_text_contents())


def test_the_keyboard_and_the_mouse_change_the_view_and_its_link(visit, showcase):
    visitor = visit()
    page = visitor.open("index.html")
    for _ in range(4):
        page.keyboard.press("Tab")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.url.endswith("benchmark.html")

    visitor.open(SLOWED).focus("#from")
    page.keyboard.press("ArrowUp")
    visitor.settle()
    for key in ("Tab", "Tab", "Space"):
        page.keyboard.press(key)
    relative = pytest.approx([0.4] * 4 + [0.5] * 8)
    assert visitor.traces("#history")["measured"]["y"] == relative
    page.reload()
    assert visitor.traces("#history")["measured"]["y"] == relative
    assert page.is_checked("#relative") and page.input_value("#from") == showcase.commits[1][:8]

    marks = page.locator("#history .scatterlayer .trace").first.locator(".point")
    start, end = marks.nth(2).bounding_box(), marks.nth(5).bounding_box()
    page.mouse.move(start["x"] - 15, start["y"] - 60)
    page.mouse.down()
    page.mouse.move(end["x"] + 20, start["y"] - 60, steps=3)
    page.mouse.up()
    page.wait_for_url(f"**to={showcase.commits[8][:8]}**")
    assert visitor.traces("#history")["measured"]["x"] == [3, 4, 7, 8]
    page.go_back()
    assert visitor.traces("#history")["measured"]["y"] == relative


def test_failed_skipped_and_never_measured_points_look_different(visit):
    visitor = visit()
    page = visitor.open("benchmark.html#" + urlencode({"name": s.FLAKY, "card": s.CARD}))
    traces = [visitor.traces("#history")[name] for name in ("failed", "skipped", "never measured")]
    assert [sorted(trace["x"]) for trace in traces] == [[s.LAST], [0], [2, *s.GAP, s.DAMAGED]]
    assert len({trace["marker"]["symbol"] for trace in traces}) == 3
    assert "this commit has no kernel" in traces[1]["text"][0]
    visitor.open("benchmark.html#name=gone")
    assert page.inner_text("#problem") == "This report has no benchmark “gone”."


def test_changes_give_the_range_the_size_the_cause_and_the_command(visit, showcase):
    page = visit().open("index.html")
    page.locator("#attention .size").first.click()
    text = page.inner_text("#open .change:target")
    assert "+25.0%" in text and "10 µs → 12.5 µs" in text and "fused: registers 32 → 168" in text
    assert f"{showcase.commits[4][:8]}~..{showcase.commits[s.SLOW][:8]}" in text and "asv find" in text
    assert "One of 3 commits" in page.inner_text("#open h3")
    assert "−50.0%" in page.inner_text("#improvements")
    assert "asv find --invert" in page.text_content("#improvements")
    platform = page.inner_text("#platform")
    assert s.MATMUL in platform and "triton 3.6 → 3.7" in platform and "Commit 11" not in platform


def test_compare_two_commits_or_two_cards(visit, showcase):
    visitor = visit()
    short = [commit[:8] for commit in showcase.commits]
    page = visitor.open("compare.html#" + urlencode({"card_a": s.CARD, "a": short[1], "b": short[8]}))
    assert [s.SHAPE, "10 µs", "12.5 µs", "▲ 1.250", "2.50×", "2.00×"] in visitor.rows("#table")
    assert "1 better, 1 worse, 7 alike" in page.inner_text("#tally") and page.is_hidden("#platform")
    page.check("#changed")
    assert [row[0] for row in visitor.rows("#table")] == [s.TIME, s.SHAPE, "n=2"]

    page.select_option("#card_b", s.OTHER_CARD)
    visitor.settle().select_option("#a", short[s.LAST])
    visitor.settle().fill("#filter", "add.time")
    assert [row[:4] for row in visitor.rows("#table")[1:]] == [
        [s.SHAPE, "12.5 µs", "never measured", "–"],
        ["n=2", "40 µs", "80 µs", "▲ 2.000"],
    ]
    assert page.is_visible("#platform")
    page.select_option("#card_b", f"{s.CARD} · other commits")
    assert visitor.settle().input_value("#b") == short[s.STRAY]


def test_the_roofline_binds_each_kernel_by_its_own_ceiling(visit):
    visitor = visit()
    page = visitor.open("roofline.html")
    assert visitor.rows(".card")[1][2:7] == ["12.5 µs", "10 µs", "80%", "memory", "1.6 TB/s"]
    assert visitor.rows(".card")[-1][2:7] == ["50 µs", "30 µs", "60%", "int8 matmul", "600 TFLOP/s"]
    matmul = visitor.traces(".chart")["suite.Matmul"]
    assert (matmul["x"], matmul["y"]) == ([3e4], [pytest.approx(600)])
    assert "No run on this machine recorded its ceilings" in page.inner_text(".card >> nth=1")


def test_every_page_works_under_a_sub_path_on_a_dark_phone(visit, showcase):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=showcase.path.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}/a%20project/html/"
        visitor = visit(root, viewport={"width": 360, "height": 700}, color_scheme="dark")
        try:
            for address in PAGES:
                page = visitor.open(address)
                assert page.evaluate("document.documentElement.scrollWidth") == 360, address
                assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 27)"
                assert page.locator("main img, main u, .shape i, h2 b").count() == 0, address
                assert page.is_hidden("#problem")
            viewer = page.request.get(root + page.get_attribute("#classic", "href"))
            assert "airspeed velocity" in viewer.text()
        finally:
            server.shutdown()


def test_a_fresh_clone_has_no_copied_file_and_says_why_it_has_no_charts(visit, showcase, tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(showcase.path, clone)
    shutil.copy(Path(__file__).parents[2] / ".gitignore", clone)
    showcase.git("-C", str(clone), "clean", "-Xdf", "html")
    kept = [path.name for path in (clone / "html").iterdir()]
    assert {"index.html", "graphs", "index.json", "data", "static"} < set(kept)
    assert not [
        name for name in kept if name.endswith((".js", ".css", ".png")) or name in ("asv.html", "vendor")
    ]

    visitor = visit(f"{(clone / 'html').as_uri()}/")
    assert "12.5 µs" in visitor.open("index.html").inner_text(".overview >> nth=0")
    assert not visitor.errors
    page = visitor.open(SLOWED)
    assert "asv publish" in page.inner_text(".no-library") and page.is_visible(".no-library")
    assert visitor.rows("#points")[0][1:4] == ["12.5 µs", "12.38 µs to 12.63 µs", "25 µs"]
    assert visitor.errors.pop() == "Failed to load resource: net::ERR_FILE_NOT_FOUND"
