"""The studio as a person uses it: the real command, its page in Chromium, and a tiny model."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import mlx_stable
from tests import helpers

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed.")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on PATH.")

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MILLISECONDS = 120_000
MARKUP = "<img src=x onerror=alert(1)>"
COLOURS = list(helpers.COLOURS)


class Studio:
    """The command in a process of its own, on the folder `photos`, with a tab that shows it."""

    def __init__(self, page, model, folder):
        self.page = page
        self.model = model
        self.folder = folder
        self.process = None

    def start(self):
        options = ["--model-path", str(self.model), "--output-path", "out", "--port", "0", "--no-browser"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "mlx_stable", "studio", str(self.folder / "photos"), *options],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(Path(mlx_stable.__file__).parents[1])},
            stdout=subprocess.PIPE,
            text=True,
        )
        address = next(filter(None, (re.search(r"http://\S+", line) for line in self.process.stdout)), None)
        assert address, "The studio ended without printing its address."
        self.page.goto(address[0])

    def stop(self):
        """Returns the runs that the studio had started, which go on without it."""
        runs = psutil.Process(self.process.pid).children(recursive=True)
        self.page.goto("about:blank")
        self.process.terminate()
        self.process.communicate(timeout=60)
        return runs

    def saved(self):
        """The text of the file that `lora` reads."""
        return (self.folder / "out/answers.jsonl").read_text()

    def shown(self, view):
        """The photos as the studio holds them, by name."""
        reply = self.page.evaluate(
            "view => fetch(`/api/photos?size=99&show=${view}`).then(r => r.json())", view
        )
        return {Path(photo["name"]).name: photo["answer"] for photo in reply["photos"]}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)


@pytest.fixture
def errors():
    """What the browser complained of. A test removes any that it provoked."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(browser, errors):
    # A spinner would keep a core busy with drawing.
    context = browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")
    context.set_default_timeout(PATIENCE_MILLISECONDS)
    tab = context.new_page()
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
    tab.on("pageerror", lambda error: errors.append(error.stack))
    yield tab
    context.close()


@pytest.fixture
def studio(page, smol, tmp_path, quick_compiler):
    studio = Studio(page, smol.path, tmp_path)
    yield studio
    if studio.process and studio.process.poll() is None:
        for run in studio.stop():
            with suppress(psutil.NoSuchProcess):
                run.kill()


def draw_photos(folder, count):
    folder.mkdir()
    for number in range(count):
        colour = COLOURS[number % 3]
        helpers.picture(number, colour=helpers.COLOURS[colour]).save(folder / f"{colour}-{number}.png")


def colour_of(name):
    return Path(name).name.split("-")[0]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go_to(page, step):
    page.get_by_role("navigation").get_by_role("link", name=step).click()


def expect_count(page, view, count):
    expect(page.locator("aside").get_by_role("button", name=view)).to_have_text(f"{view}{count}")


def set_up_classes(page, kind, names):
    page.locator(f"input[name=kind][value={kind}]").check()
    page.get_by_label("Class 1", exact=True).focus()
    for name in names:
        page.keyboard.type(name)
        page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".card").first).to_be_focused()


def start_training(page, epochs):
    go_to(page, "Train")
    page.get_by_text("Options", exact=True).click()
    page.locator("[name=learning_rate]").fill("0.02")
    page.locator("[name=epochs]").fill(str(epochs))
    expect(page.locator(".command code")).to_contain_text(re.compile(f"lora .*--epochs {epochs}"))
    button(page, "Start training").click()
    expect(page.locator(".run h2")).to_have_text("run-001")


def wait_for_the_verdict(page):
    expect(page.locator(".run .status")).to_have_text(re.compile("finished|failed|stopped"))
    assert page.locator(".run .status").inner_text() == "finished", page.locator(".run").text_content()
    expect(page.locator(".verdict")).to_be_visible()
    expect(page.get_by_role("img", name="The loss at each update")).to_be_visible()


def try_a_photo(page, path):
    go_to(page, "Try")
    expect(page.locator(".command code").first).to_contain_text("run-001")
    expect(button(page, "Choose a photo")).to_be_enabled()
    page.get_by_label("Photo", exact=True).set_input_files(path)
    expect(page.locator(".result h3, .result .failure").first).to_be_visible()
    assert "Answer of run-001" in page.locator(".result").inner_text()


def test_labels_go_from_a_bare_folder_to_an_answer(studio, page, tmp_path):
    draw_photos(tmp_path / "photos", 24)
    studio.start()
    set_up_classes(page, "label", COLOURS)

    for card in page.locator(".card").all():
        expect(card).to_be_focused()
        page.keyboard.press(str(1 + COLOURS.index(colour_of(card.get_attribute("title")))))
    expect_count(page, "Confirmed", 12)
    page.keyboard.press("Enter")
    suggested = page.locator(".card[data-status=suggested]")
    expect(suggested).to_have_count(12)
    expect(suggested.locator(".tag")).to_have_text(
        [colour_of(one.get_attribute("title")) for one in suggested.all()]
    )
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="All done")).to_be_visible()

    page.reload()
    expect_count(page, "Confirmed", 24)
    page.keyboard.press("z")
    expect_count(page, "Confirmed", 12)
    expect(page.locator(".card")).to_have_count(12)
    page.keyboard.press("Enter")
    expect_count(page, "Confirmed", 24)
    confirmed = studio.shown("confirmed")
    assert confirmed == {name: colour_of(name) for name in confirmed}

    start_training(page, epochs=1)
    studio.stop()
    studio.start()
    expect_count(page, "Confirmed", 24)
    go_to(page, "Train")
    wait_for_the_verdict(page)

    go_to(page, "Review")
    cell = page.locator(".confusion button").first
    photos = int(cell.inner_text())
    cell.click()
    expect(button(page, "Show all mistakes")).to_be_visible()
    cards = page.get_by_role("list", name="Held-out photos").locator(".card")
    expect(cards).to_have_count(photos)
    name = Path(cards.first.get_attribute("title")).name
    other = (COLOURS.index(colour_of(name)) + 1) % 3
    cards.first.focus()
    with page.expect_response("**/api/answers"):
        page.keyboard.press(str(1 + other))
    assert studio.shown("confirmed")[name] == COLOURS[other]

    try_a_photo(page, tmp_path / "photos/red-0.png")
    assert page.locator(".result .tag").inner_text() in COLOURS


def test_fields_go_from_a_bare_folder_to_an_answer(studio, page, errors, tmp_path):
    draw_photos(tmp_path / "photos", 12)
    studio.start()
    page.locator("input[name=kind][value=fields]").check()
    page.get_by_label("Field 1", exact=True).fill("colour")
    page.get_by_label("Field 2", exact=True).fill("lines")
    page.get_by_label("Type of Field 2", exact=True).select_option("items")
    page.get_by_label("Field 2 column 1", exact=True).fill("price")
    page.get_by_label("Type of Field 2 column 1").select_option("number")
    button(page, "Start labelling").click()
    expect(page.locator(".card").first).to_be_focused()

    def type_the_answer(price):
        colour = colour_of(page.locator(".editor h2").inner_text())
        page.get_by_label("colour", exact=True).fill(colour)  # From here on, no suggestion changes the form.
        while page.locator(".items tbody tr").count():
            button(page, "Remove lines 1").click()
        button(page, "Add a row to lines").click()
        page.keyboard.type(price)
        return {"colour": colour, "lines": [{"price": price}]}

    page.keyboard.press("Space")
    name = Path(page.locator(".editor h2").inner_text()).name
    type_the_answer("lots")
    page.keyboard.press("Enter")
    expect(page.locator(".editor").get_by_role("alert")).to_contain_text("lots")
    expect(page.get_by_label("lines 1 price")).to_have_attribute("aria-invalid", "true")
    typed = type_the_answer("2")
    expect(page.get_by_text("Saved, not confirmed yet")).to_be_visible()
    errors[:] = [error for error in errors if "status of 400" not in error]

    page.reload()
    expect(page.locator(".card").first).to_be_focused()
    assert studio.shown("todo")[name] == typed
    page.keyboard.press("Space")
    for number in range(1, 13):
        expect(page.locator(".editor .top")).to_contain_text(f"{number} of 12")
        type_the_answer("2")
        page.keyboard.press("Enter")
    expect(page.locator(".editor")).to_be_hidden()
    expect_count(page, "Confirmed", 12)

    start_training(page, epochs=20)  # Enough for a random model to learn where an answer ends.
    studio.stop()
    studio.start()
    go_to(page, "Train")
    wait_for_the_verdict(page)
    try_a_photo(page, tmp_path / "photos/red-0.png")
    assert page.locator(".result dt").all_inner_texts() == ["colour", "lines"], page.inner_text(".result")


def test_boxes_are_drawn_moved_and_removed_and_markup_stays_text(studio, page, tmp_path):
    name = f"{MARKUP}.png"
    (tmp_path / "photos").mkdir()
    helpers.picture(size=(80, 40)).save(tmp_path / "photos" / name)
    studio.start()
    set_up_classes(page, "boxes", ["plain", MARKUP])
    page.keyboard.press("Space")
    expect(page.locator(".editor h2")).to_contain_text(name)
    frame = page.locator(".editor .frame.loaded").bounding_box()

    def drag(*points):
        for (across, down), act in zip(points, (page.mouse.down, page.mouse.up), strict=True):
            page.mouse.move(
                frame["x"] + across * frame["width"], frame["y"] + down * frame["height"], steps=3
            )
            act()

    page.keyboard.press("n")  # From here on, no suggestion changes the form.
    while page.locator(".editor .box").count():
        button(page, "Remove box 1").click()
    drag((0.4, 0.5), (0.1, 0.2))
    page.keyboard.press("2")
    drag((0.3, 0.4), (0.4, 0.5))  # By its middle.
    drag((0.5, 0.6), (0.6, 0.8))  # By its corner.
    page.keyboard.press("ArrowRight")
    drag((0.7, 0.1), (0.9, 0.3))
    expect(page.locator(".editor .box")).to_have_text([MARKUP, MARKUP])
    page.keyboard.press("Delete")
    page.keyboard.press("Enter")
    expect_count(page, "Confirmed", 1)

    (box,) = studio.shown("confirmed")[name]
    assert box.pop("label") == MARKUP
    assert box == pytest.approx({"left": 0.21, "top": 0.3, "right": 0.61, "bottom": 0.8}, abs=0.02)
    assert MARKUP in studio.saved()
    expect(page.locator("aside")).to_contain_text(MARKUP)
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_no_answer_is_lost_silently(studio, page, errors, tmp_path):
    draw_photos(tmp_path / "photos", 1)
    studio.start()
    page.locator("input[name=kind][value=text]").check()
    page.get_by_label("Question for the model").fill("What is it?")
    button(page, "Start labelling").click()
    expect(page.locator(".card")).to_be_focused()
    other = page.context.new_page()

    for tab, text in ((page, "first"), (other, "second")):
        tab.goto(page.url)
        tab.locator(".card").click()
        with tab.expect_response("**/api/answers"):
            tab.get_by_label("Answer", exact=True).fill(text)
    other.close()
    expect(page.get_by_label("Answer", exact=True)).to_have_value("second")

    page.keyboard.press("Escape")
    expect(page.locator(".card")).to_be_focused()
    page.context.set_offline(True)
    page.keyboard.press("s")
    expect(page.locator("#toast")).to_contain_text("run mlx-stable studio again")
    expect(page.locator(".card")).to_have_attribute("data-status", "edited")
    page.goto("about:blank")
    errors[:] = [error for error in errors if "ERR_INTERNET_DISCONNECTED" not in error]
