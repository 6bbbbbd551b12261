"""Each link and row of the report leads to the very thing that it names."""

from playwright.sync_api import expect

from profd.model import Options
from profd.model._records import POSTMORTEM_CALLER
from profd.trace import load, summarize
from tests.support.gpu_scenes import ALL_REDUCE, gpu, shapes
from tests.support.report import PHONE
from tests.support.scenes import Scene, repeat
from tests.support.site import ROOT
from tests.support.sources import capture, manifest, op, steps, target


def assert_selected(page, name, *facts):
    expect(page.locator("#details h3")).to_have_text(name)
    shown = page.text_content("#details > p").split(" · ")
    assert set(facts) <= set(shown), shown
    expect(page.locator("canvas")).to_be_focused()


def show_finding(page, words):
    card = page.locator(".answer", has=page.locator("h1, h2", has_text=words))
    card.get_by_role("button", name="Show it on the timeline").click()


def test_a_finding_leads_to_its_collection_and_to_the_step_that_it_names(open_report, tmp_path):
    def collects(scene, number):
        scene.run("gc", 30_000 if number == 6 else 20_000, "gc").train()

    page = open_report(repeat(collects).write(tmp_path / "gc.json"))
    show_finding(page, "garbage collector")
    assert_selected(page, "gc", "30 ms", "step 6")

    scene = Scene()
    for number in range(12):
        # The longest single call is in another step than the stall, which has many shorter ones.
        for _ in range(40 if number == 8 else 0):
            scene.wait(3000, "upload").wait(3000, "upload").wait(3000, "poll")
        for _ in range(3 if number == 2 else 0):
            scene.wait(3000, "upload")
        scene.train()
    source = capture(tmp_path / "stall", [*steps(*scene.boundaries), *scene.lines], scene.events)
    page = open_report(source)
    expect(page.locator("#verdict")).to_contain_text("in step 8")
    page.locator("#verdict .link").click()
    assert_selected(page, "upload (train.py)", "step 8")


def test_a_finding_leads_to_the_rank_that_its_figures_are_of(open_report, tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    for rank, (prepare, waits) in enumerate(((30_000, 0), (20_000, 10_000))):
        scene = Scene()
        for number in range(10):
            # The other rank has the longest call of that name.
            extra = 15_000 * (rank == 1 and number == 4)
            scene.run("prepare", prepare + extra, "user_annotation").train(all_reduce=waits + 500)
        scene.write(folder / f"{rank}.json", rank)
    finding = summarize(load(folder)).findings[0]
    assert finding.where == "prepare" and "These figures are of rank 0." in finding.evidence
    page = open_report(folder)
    page.locator("#verdict .link").click()
    assert_selected(page, "prepare", "30 ms", "rank 0")


def test_every_row_leads_to_its_own_longest_call_on_any_rank(open_report, tmp_path):
    def step(scene, number, rank):
        for size, slow_at in ((64, (1, 2)), (512, (0, 4))):
            length = size * (3 if (rank, number) == slow_at else 1)
            scene.launch(length=length, **shapes([size, size], [size, size]))
            on = {"Collective name": "allreduce", "In msg nelems": size, "dtype": "Float"}
            scene.launch(ALL_REDUCE, 2 * length, by="nccl:all_reduce", on=on)
        scene.run("aten::sort", 6600 if (rank, number) == (1, 3) else 8).block()

    (folder := tmp_path / "ranks").mkdir()
    for rank in range(2):
        gpu(lambda s, n, rank=rank: step(s, n, rank)).write(folder / f"{rank}.json", rank)
    page = open_report(folder)
    for table, row, *selected in (
        ("Operators", "aten::sort", "aten::sort", "6.6 ms", "rank 1", "step 3"),
        ("Shapes", "512×512", "aten::mm", "rank 0", "step 4"),
        ("Shapes", "64×64", "aten::mm", "rank 1", "step 2"),
        ("Collectives", "2 KB", ALL_REDUCE, "3.07 ms", "rank 0"),
        ("Collectives", "256 B", ALL_REDUCE, "384 µs", "rank 1"),
    ):
        page.select_option("#timeline-rank", label="rank 0")
        page.get_by_role("tab", name=table).click()
        page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
        page.locator("tr", has_text=row).get_by_role("button").click()
        assert_selected(page, *selected)
        if table == "Shapes":
            expect(page.locator("#details")).to_contain_text(row)


def test_the_step_of_a_death_is_marked_and_left_out_of_the_figures(open_report, tmp_path):
    scene = repeat(lambda s, n: s.train(forward=3000 + 1000 * n), times=3).wait(5e6).end_step()
    made = target(tmp_path / "dead", steps(*scene.boundaries), scene.events)
    source = manifest(
        tmp_path / "dead", made, options=Options(last_steps=5), caller=POSTMORTEM_CALLER
    )
    page = open_report(source)
    expect(page.locator(".figure")).to_have_text(
        ["Median step11 msof 3 steps", "Slowest step12 msshow step 2"]
    )
    expect(page.locator("#rank-bars")).to_contain_text("6 ms · 55%")
    expect(page.locator("#step-chart .rule").last).to_have_text("15 ms")
    page.locator(".column", has_text="died").click()
    expect(page.locator("#step-reading")).to_contain_text("Step 3: unfinished")


def test_a_post_mortem_leads_to_the_last_operator_of_the_process_that_it_names(open_report):
    page = open_report(ROOT / "tests/data/postmortem_store/67df2609")
    expect(page.locator("#verdict")).to_contain_text("once the job runs again")
    page.get_by_role("button", name="Show the last moments of rank 0").click()
    assert_selected(page, "c10d::allreduce_", "step 40")
    page = open_report(ROOT / "tests/data/postmortem_store/8c04ab7b")
    page.get_by_role("button", name="Show its last moments").click()
    assert_selected(page, "FusedBackward", "step 40")


def test_the_focus_outlives_show_more_and_a_phone_tells_workers_apart(open_report, tmp_path):
    scene = Scene()
    for number in range(13):
        scene.run(f"aten::op{number}", 1000 - number).wait(1000 - number, f"function{number}")
    scene.events += [op("aten::stack", 0, 500, pid=pid, tid=pid) for pid in (4100200, 4100201)]
    lines = [*steps(0, scene.now), *scene.lines]
    page = open_report(capture(tmp_path / "capture", lines, scene.events), PHONE)
    for button, rows, shown in (("#more", "tbody tr", 12), ("#more-lines", "#line-bars > *", 24)):
        page.press(button, "Enter")
        expect(page.locator(button)).to_be_hidden()
        expect(page.locator(rows).nth(shown).locator("button")).to_be_focused()
    for pid in ("4100200", "4100201"):
        lane = page.locator(".lane", has_text=pid)
        box, number = lane.bounding_box(), lane.get_by_text(pid, exact=True).first.bounding_box()
        assert number["width"] > 30 and number["x"] + number["width"] <= box["x"] + box["width"] + 1
