"""What a kernel engineer asks of the pages, in Chromium, on a history whose answers are known."""

import json
import re
import shutil
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.report import story as s
from tests.report.made_up import csv_rows
from tests.report.visitor import OVERLAPS, address

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("report")
PHONE = {"width": 360, "height": 700}


def view(page):
    return {name: value for name, (value,) in parse_qs(urlsplit(page.url).fragment).items()}


def row_of(visitor, table, *words):
    (row,) = (row for row in visitor.rows(table) if all(word in row[0] for word in words))
    return row


def test_a_wall_times_speed_up_is_one_number_and_follows_from_the_times_beside_it(visit, story):
    visitor = visit(story.html)
    visitor.open("index.html")
    call = row_of(visitor, "calls", "Steady step (wall)")
    assert call[1:4] == ["187 µs | 380 µs alone", "202 µs | eager", "1.08×"]
    visitor.open("compare.html")
    assert row_of(visitor, "series", s.WALL)[6:] == [
        "0.53× | 380 µs against 202 µs eager, timed apart",
        "1.08× | 187 µs against 202 µs eager, in turn",
    ]
    page = visitor.open(address("benchmark", name=s.WALL))
    assert "1.08×: 187 µs against 202 µs eager, in turn" in visitor.hover("#history", -1)
    assert "1.08×" in page.inner_text("#figures")
    row = next(row for row in csv_rows(story.html / "current.csv") if row["benchmark"] == s.WALL)
    numbers = [float(row[name]) for name in ("value", "value_beside_peer", "peer_value", "speedup")]
    assert numbers == pytest.approx([380e-6, 187e-6, 202e-6, 202 / 187])
    assert "| 187 µs (380 µs alone) | 202 µs | 1.08× eager |" in (story.html / "summary.md").read_text()


def test_errors_that_had_another_reference_are_left_out_with_the_reason(visit, story):
    visitor = visit(story.html)
    page = visitor.open(address("benchmark", name=s.ERROR, shape=s.SIZES[1]))
    shown = [value for value in visitor.traces("#history")["cublas"]["y"] if value == value]
    assert shown == [0.0004] * 7
    assert "cublas are withdrawn: it had another reference" in page.inner_text("#remarks")


def test_a_zoom_into_a_gap_and_ends_in_the_wrong_order_work(visit, story):
    visitor = visit(story.html)
    page = visitor.open(address("benchmark", name=s.MENDED))
    whole = visitor.traces("#history")["measured"]["x"]
    visitor.drag("#history", (0.2, 0.5), (0.3, 0.5))
    assert visitor.traces("#history")["measured"]["x"] == [3, s.SLOWED]
    page.click("#all")
    assert visitor.traces("#history")["measured"]["x"] == whole
    assert page.evaluate("byId('history').layout.xaxis.range") == [-0.5, s.LAST + 0.5]

    page.select_option("#to", story.short[3])
    visitor.settle().select_option("#from", story.short[23])
    assert visitor.traces("#history")["measured"]["x"] == [23, 24, 25] and "to" not in view(page)
    visitor.open(address("benchmark", name=s.MENDED, to=story.short[10][:7], **{"from": story.short[12]}))
    assert visitor.traces("#history")["measured"]["x"] == [10, 11, 12]


def test_a_peer_keeps_its_colour_and_axes_speak_in_ratios_and_units(visit, story):
    visitor, colours = visit(story.html), set()
    for name, shape in ((s.MATMUL, s.SIZES[0]), (s.MATMUL, s.SIZES[1]), (s.ERROR, s.SIZES[1])):
        visitor.open(address("benchmark", name=name, shape=shape))
        for traces in map(visitor.traces, ("#history", "#scaling")):
            colours |= {(peer, traces[peer]["line"]["color"]) for peer in {"eager", "cublas"} & traces.keys()}
    assert len(colours) == len({colour for _, colour in colours}) == 2

    visitor.open(address("benchmark", name=s.MENDED, relative=1))
    assert all(text.endswith("×") for text in visitor.texts("#history .ytick")) and visitor.texts(".ytick")
    assert {"3.00× → 2.14×", "2.14× → 2.50×"} < set(visitor.texts("#history .annotation-text"))
    assert visitor.hover("#history", 0).startswith("3.00×: ")
    assert visitor.traces("#history")["eager"]["text"][0].startswith("eager: 1.00×")

    visitor.open(address("benchmark", name=s.PEAK))
    ticks = visitor.texts("#scaling .xtick")
    assert all(re.fullmatch(r"\d{1,3} [KMG]iB", text) for text in ticks) and "GiB" in ticks[-1]


def test_tags_label_their_points_and_environments_make_one_line_with_a_marker(visit, story):
    visitor = visit(story.html)
    visitor.open(address("benchmark", name=s.STEADY))
    traces = visitor.traces("#history")
    assert traces["measured"]["y"] == pytest.approx([100] * 16 + [80] * 5)
    assert traces["new card or software"]["text"] == ["environment old → new"]
    assert traces["releases"]["x"] == [s.TRADED] and "on the way to v1.0.1" in traces["releases"]["text"][0]
    assert set(visitor.texts("#history .annotation-text")) == {"v1.0", "v1.0.1", "−20.0% platform"}


def test_a_rate_is_ahead_when_it_is_higher_and_what_was_not_checked_is_said(visit, story):
    visitor = visit(story.html)
    page = visitor.open(address("benchmark", name=s.RATE, relative=1))
    traces = visitor.traces("#history")
    assert (traces["measured"]["y"][0], traces["eager"]["y"][0]) == (1.5, 0.5)
    assert "result is not checked" in page.inner_text("#remarks") and "no cost" in page.inner_text("#remarks")
    visitor.open("index.html")
    row = row_of(visitor, "calls", "Copy")
    assert row[1:4] == ["900 | GB/s", "600 | compiled", "1.50×"] and row[6] == "not checked"


def test_a_step_lists_its_commits_and_each_has_a_page(visit, story):
    visitor = visit(story.html)
    suspects = [story.short[n] for n in range(s.SLOWED, 3, -1)]
    page = visitor.open(address("benchmark", name=s.MENDED))
    assert visitor.texts("#steps .range li code") == suspects and "+20.0%" in page.inner_text("#figures")
    visitor.open("changes.html")
    assert visitor.texts("#steps .range li code") == suspects
    visitor.follow(page.get_by_role("link", name="A step of +40.0%"))
    visitor.follow(page.get_by_role("link", name="6 commits", exact=True))
    assert visitor.texts("#commits code") == suspects

    visitor.follow(page.get_by_role("link", name=suspects[-1]))
    ((series, step, causes),) = visitor.rows("worse")
    assert s.MENDED in series and step.startswith("+40.0% | 100 µs → 140 µs") and "32 → 96" in causes
    assert page.inner_text("h1") == "Commit 4" and "not measured" in page.inner_text("#measured")
    visitor.open(address("commit", commit=story.short[s.HALF_MENDED][:7]))
    assert visitor.column("better", 1) == ["−14.3% | 140 µs → 120 µs | improvement"] and page.is_hidden(
        "#worse"
    )
    visitor.follow(page.get_by_role("link", name="Compare it with"))
    assert visitor.rows("series")[0][4:6] == ["faster", "−14.3%"]


def test_noise_in_wall_time_is_no_regression_and_differences_come_first(visit, story):
    visitor = visit(story.html)
    page = visitor.open(address("compare", a=story.short[2], b=story.short[3]))
    assert row_of(visitor, "series", s.NOISY, "rows=1")[3:6] == ["2.100", "unconfirmed", ""]
    assert not page.locator("#series .worse").count()
    visitor.open(address("compare", a=story.short[2], b=story.short[s.TRADED]))
    verdicts = visitor.column("series", 4)
    assert verdicts[:2] == ["slower", f"slower (accepted) | {s.REASON}"]
    assert set(verdicts[2:-1]) <= {"unconfirmed", "same"} and verdicts[-1] == "incomparable"
    assert s.NOISY not in visitor.open("changes.html").text_content("main")


def test_the_overview_has_todays_gap_and_a_slower_wall_time_but_no_accepted_step(visit, story):
    visitor = visit(story.html)
    page = visitor.open("index.html")
    wall, mended = visitor.rows("worse")
    assert mended[:4] == [f"{s.MENDED} | rows=64", "100 µs", "120 µs", "+20.0%"]
    assert "A step of +40.0%" in mended[4] and "Widen the tiles" in mended[4] and "32 → 96" in mended[4]
    assert wall[:4] == [f"{s.WALL} | rows=64", "150 µs", "380 µs", "+153.3%"]
    # The other wall times' peers doubled at that commit.
    assert "Its best peer moved by +1.0%" in wall[4]

    visitor.open("changes.html")
    assert [row[1:4] for row in visitor.rows("open")] == [wall[1:4], mended[1:4]]
    page.fill("#steps input", "is:accepted")
    assert s.ACCEPTED in page.inner_text("#steps") and f"Accepted: {s.REASON}" in page.inner_text("#steps")
    for name in ("summary.md", "regressions.xml"):
        text = (story.html / name).read_text()
        assert "+20.0%" in text and "+40.0%" not in text and "Accepted.time" not in text


def test_compare_keeps_its_commits_and_takes_any_name_of_one(visit, story):
    visitor = visit(story.html)
    page = visitor.open(address("compare", a=story.short[1], b=story.short[3]))
    for side in "ab":
        visitor.settle().select_option(f"#card_{side}", "Other")
    assert "was not measured on Other" in visitor.settle().inner_text("#problem")
    assert view(page) == {"card_a": "Other", "a": story.short[1], "card_b": "Other", "b": story.short[3]}
    for side in "ab":
        visitor.settle().select_option(f"#card_{side}", "G")
    assert visitor.settle().is_hidden("#problem") and "Commit 3" in page.inner_text("#about_b")

    names = {
        story.short[s.LAST][:7]: s.LAST,
        "v1.0": s.TAGGED,
        "widen": s.SLOWED,
        story.commits[13].upper(): 13,
    }
    for typed, number in names.items():
        page.fill("#b", typed)
        page.press("#b", "Enter")
        expect(page.locator("#b")).to_have_value(story.short[number])
        assert visitor.settle().is_hidden("#problem")
    visitor.open(address("compare", b="Commit"))
    assert re.fullmatch(r"“Commit” fits \d+ commits\.", page.inner_text("#problem"))


def test_a_file_that_failed_to_load_is_asked_for_again(visit, story):
    visitor, failures = visit(story.html), []
    visitor.page.route(
        "**/commits0.js", lambda route: route.abort(failures.pop()) if failures else route.fallback()
    )
    visitor.open("classic.html")
    failures.append("failed")
    page = visitor.open("compare.html")
    assert not failures and page.is_hidden("#problem") and visitor.rows("series")
    failures += ["failed"] * 2
    page.reload()
    assert "cannot be loaded" in visitor.settle().inner_text("#problem")
    page.get_by_role("button", name="Try again").click()
    assert visitor.settle().is_hidden("#problem") and visitor.rows("series")
    page.unroute("**/commits0.js")
    assert len(visitor.errors) == 3
    visitor.errors.clear()


def test_the_roofline_ranks_by_time_lost_explains_odd_shares_and_links_its_zoom(visit, story):
    visitor = visit(story.html)
    page = visitor.open("roofline.html")
    near, tiny, over = visitor.rows("calls")
    assert [(row[1], row[4]) for row in (near, tiny, over)] == [
        ("100 µs", "75%"),
        ("4.999 µs", "<1%"),
        ("none", "110%"),
    ]
    assert "a plain copy of as many bytes takes 3 µs" in tiny[0] and "beats the library matmul" in over[0]

    def ranges():
        return visitor.settle().evaluate("['x', 'y'].flatMap(a => byId('roofline').layout[a + 'axis'].range)")

    whole = ranges()
    visitor.drag("#roofline", (0.2, 0.1), (0.6, 0.6))
    zoomed = ranges()
    page.reload()
    assert ranges() == zoomed and whole[0] < zoomed[0] < zoomed[1] < whole[1] and whole[2] < zoomed[2]
    page.click("#all")
    assert ranges() == whole


def test_no_label_overprints_on_a_phone(visit, story):
    visitor = visit(story.html, viewport=PHONE, has_touch=True)
    views = [{"name": s.MENDED}, {"name": s.MENDED, "relative": 1}, {"name": s.PEAK}, {"name": s.MATMUL}]
    for where in (*(address("benchmark", **found) for found in views), "roofline.html", "model.html"):
        page = visitor.open(where)
        assert page.evaluate(OVERLAPS, ".chart:not([hidden]) text") == [], where
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], where
    page.select_option("#kernels select", "-ours")
    assert [name.partition(" ")[0] for name in visitor.column("kernels")][:2] == ["int8_matmul", "flash"]


def test_the_keyboard_reaches_any_benchmark_in_a_few_keys_and_its_focus_stays_in_view(visit, story):
    visitor = visit(story.html, viewport={"width": 1200, "height": 400})
    page = visitor.open("index.html")
    page.keyboard.type("/noisy rows=5")
    expect(page.locator("#found a")).to_have_text([f"{s.NOISY} rows=5"])
    with page.expect_navigation(url="**/benchmark.html*"):
        page.keyboard.press("Enter")
    assert view(page) == {"name": s.NOISY, "shape": "rows=5"}

    visitor.open("index.html#calls")
    stops = page.locator("#calls tbody a:not([tabindex='-1'])")
    assert stops.count() == 3
    stops.first.focus()
    page.keyboard.press("End")
    visible = """() => {
        const box = document.activeElement.getClientRects()[0];
        return document.activeElement.contains(document.elementFromPoint(box.x + 2, box.y + 2));
    }"""
    for _ in visitor.rows("calls")[1:]:
        page.keyboard.press("ArrowUp")
        assert page.evaluate(visible)
    assert page.evaluate("document.activeElement.closest('tr').sectionRowIndex") == 0


def test_the_search_finds_benchmarks_and_commits_from_any_page(visit, story):
    visitor = visit(story.html)
    page = visitor.open("changes.html")
    wanted = {
        "INT8": [s.MATMUL, s.PEAK, s.ERROR],
        "layernorm mended": [s.MENDED],
        "65536 error": [s.ERROR],
        story.short[5][:7]: [story.short[5]],
        "the tiles": [story.short[s.SLOWED]],
        "v1.0.1": [story.short[s.RELEASE]],
        "nothing like it": [],
    }
    for text, names in wanted.items():
        page.fill("#query", text)
        expect(page.locator("#found a")).to_have_text([re.compile(f"^{name} ") for name in names])
    page.fill("#query", "unroll")
    page.reload()
    visitor.follow(page.locator("#found a"))
    assert page.inner_text("h1") == "Unroll the tail"


def test_every_table_sorts_and_filters_and_the_address_holds_it(visit, story):
    visitor = visit(story.html)
    page = visitor.open("index.html")
    page.fill("#calls input", "int8")
    for _ in range(2):
        page.locator("#calls").get_by_role("button", name="Now").click()
    assert view(page) == {"calls.filter": "int8", "calls.sort": "-now"}
    page.reload()
    assert visitor.column("calls", 1) == ["2 ms", "400 µs", "5 µs"]

    pages = ["index.html", "model.html", "changes.html", "commit.html", "compare.html", "roofline.html"]
    for where in (*pages, address("benchmark", name=s.MATMUL)):
        visitor.open(where)
        assert not page.locator("table:not(.listing table)").count()
        for table in page.locator(".listing:has(tbody tr + tr)").evaluate_all("all => all.map(t => t.id)"):
            page.locator(f"#{table} th button").first.click()
            rising = visitor.column(table)
            page.locator(f"#{table} th button").first.click()
            assert visitor.column(table)[0] != rising[0], (where, table)
            page.fill(f"#{table} input", "nothing like it")
            assert visitor.rows(table) == [], (where, table)


def test_every_count_leads_to_a_list_of_as_many(visit, story):
    visitor, seen = visit(story.html), []
    for where in ("index.html", "changes.html", address("compare", a=story.short[2])):
        page = visitor.open(where)
        for count in page.locator("#counts a", has_not_text="geomean").all():
            number = int(count.locator("b").inner_text())
            visitor.follow(count)
            table = page.locator(f"#{count.get_attribute('data-target')}")
            steps = table.locator(".part:visible").count()
            assert (steps or table.locator("tbody tr").count()) == number, count.inner_text()
            expect(table.locator("h2")).to_be_in_viewport()
            seen.append(number)
    assert len(seen) > 10 and max(seen) > 10
    visitor.follow(visitor.open("index.html").get_by_role("link", name="21 commits measured"))
    assert len(visitor.rows("commits")) == 21


def test_the_overview_opens_with_models_and_a_models_page_shows_where_its_time_goes(visit, story):
    visitor = visit(story.html)
    page = visitor.open("index.html")
    assert visitor.texts("main h2")[:2] == ["Whole models", "Worse today than at its best"]
    (row,) = visitor.rows("models")
    assert row[1:7] == ["20 ms | 21 ms alone", "26 ms | compiled", "1.30×", "16 ms", "2 GiB", "0.02"]
    visitor.follow(page.get_by_role("link", name="Bert training"))
    assert "1.30×" in page.inner_text("#figures")
    assert row_of(visitor, "sides", "compiled")[1:] == ["26 ms", "24 ms", "3 GiB", "0.001"]
    assert visitor.rows("modules") == [
        ["the whole model", "16 ms", "24 ms", "8 ms", "10 ms", "6 ms"],
        ["embed", "1 ms", "1 ms", "", "1 ms", ""],
        ["encoder.layer.*", "13 ms", "21 ms", "8 ms", "7 ms", "6 ms"],
        ["encoder.layer.*.attention", "4 ms", "", "", "4 ms", ""],
        ["encoder.layer.*.mlp.up", "9 ms", "", "", "3 ms", "6 ms"],
    ]
    visitor.follow(page.get_by_role("link", name="encoder.layer.*", exact=True))
    assert [[row[0].partition(" ")[0], *row[1:]] for row in visitor.rows("kernels")] == [
        ["cublas_gemm", "", "", "16 ms", "2"],
        ["int8_matmul", "9 ms", "4", "", ""],
        ["flash", "4 ms", "2", "5 ms", "2"],
    ]
    visitor.follow(page.locator("#sides a").first)
    visitor.follow(page.locator("#model-link a"))
    assert page.is_hidden("#problem") and view(page)["name"] == s.MODEL["time_step"]


def test_a_pair_that_was_not_judged_gets_steps_and_a_command_but_no_verdict(visit, story, tmp_path):
    site = shutil.copytree(story.html, tmp_path / "html")
    (path,) = site.glob("data/g-??????/commits0.js")
    name, columns = json.loads(
        f"[{path.read_text().removeprefix('reportData(').removesuffix(');' + chr(10))}]"
    )
    path.write_text(f"reportData({json.dumps(name)},{json.dumps([c | {'verdicts': {}} for c in columns])})")
    visitor = visit(site)
    page = visitor.open(address("compare", a=story.short[2], b=story.short[10]))
    assert f"asv compare --machine=G {story.short[2]} {story.short[10]}" in page.inner_text("#unjudged")
    assert set(visitor.column("series", 4)) == {""} and visitor.rows("series")[0][5] == "+40.0%"
