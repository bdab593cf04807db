"""The page, in headless Chromium."""

import json
import os
import shutil
from importlib.util import find_spec

import pytest

from gpuheap.cli.reporting import Targets, report
from support import MiB
from support.scripted_traces import Script, own

# A machine that runs only the GPU tests collects this file too, and may have no Selenium.
if HAS_SELENIUM := find_spec("selenium") is not None:
    from selenium import webdriver
    from selenium.webdriver.common.by import By
    from selenium.webdriver.support.wait import WebDriverWait

HOSTILE = "</script><img src=x onerror=alert(1)><a href='x'>&amp;{{7*7}}<!--"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=1280,1600"""


@pytest.fixture(scope="module")
def browser(pytestconfig):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (HAS_SELENIUM and chromium and driver):
        stop = pytest.fail if pytestconfig.getoption("--require-browser") else pytest.skip
        stop("needs a browser: apt-get install chromium chromium-driver, and pip install selenium")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Open the page of some scripts. Whatever a test does, it must log and fetch nothing."""
    page = tmp_path / "page.html"

    def show(*scripts):
        paths = [script.save(tmp_path / f"{at}.gpuheap") for at, script in enumerate(scripts)]
        report(paths, Targets(page, None, None), None, 8)
        browser.get_log("performance")
        browser.get(page.as_uri())
        wait(browser, lambda: find(browser, "body[data-ready]"))

    yield show
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [each["params"] for each in events if each["method"] == "Network.requestWillBeSent"]
    urls = {each["request"]["url"] for each in requests}
    assert {url for url in urls if not url.startswith("data:")} == {page.as_uri()}


def wait(browser, condition):
    return WebDriverWait(browser, 60, poll_frequency=0.05).until(lambda _: condition())


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
    return browser.execute_script(script, selector)


def click(browser, selector, words):
    index = next(at for at, text in enumerate(texts(browser, selector)) if words in text)
    # By position, since Plotly listens on a layer above its labels.
    webdriver.ActionChains(browser, 0).click(find(browser, selector)[index]).perform()


def job(rank=None, spike=30 * MiB):
    script = Script(rank=rank)
    script.sources |= {2: "weights = load()", 10: "logits = model(batch)"}
    script.held(128 * MiB)
    script.alloc(20 * MiB, own(1), own(2, "load"))
    script.free(script.alloc(spike, own(1), own(10, "predict"), library="cupy"))
    for _ in range(30):
        script.free(script.alloc(MiB, own(20)))
    return script


def test_clicks_sort_regroup_zoom_and_choose_a_moment(browser, show):
    show(job())
    labels = "#holders td:nth-child(4)"
    assert texts(browser, "#moment")[0].startswith("Who holds 50.0 MiB at the peak")
    assert texts(browser, labels) == ["/job/train.py:10", "/job/train.py:2"]
    assert texts(browser, "#findings pre") == ["weights = load()"]

    click(browser, "#holders th button", "line")
    assert texts(browser, labels) == ["/job/train.py:2", "/job/train.py:10"]
    click(browser, "#groupings button", "library")
    assert texts(browser, labels) == ["cupy", "torch"]

    assert "load · train.py:2 · 20.0 MiB" in texts(browser, "#flame text")
    click(browser, "#flame text", "predict")
    wait(browser, lambda: not any("load" in text for text in texts(browser, "#flame text")))

    click(browser, "#timeline .nsewdrag", "")
    wait(browser, lambda: "the peak" not in texts(browser, "#moment")[0])
    assert "cupy" not in texts(browser, labels)


def test_hostile_names_stay_text(browser, show):
    script = Script(command=(HOSTILE,))
    script.sources[1] = HOSTILE
    script.alloc(MiB, own(1, HOSTILE, file=HOSTILE), name=HOSTILE, library=HOSTILE)
    script.add("out_of_memory", nbytes=1, name=HOSTILE)
    show(script)
    click(browser, "#groupings button", "name")
    click(browser, "#flame text", "script")
    wait(browser, lambda: texts(browser, "#flame .hovertext"))
    for selector in "#flame text", "#flame .hovertext", "#holders td", "#split-legend", "pre":
        assert any(HOSTILE in text for text in texts(browser, selector)), selector
    assert find(browser, "img, a[*|href='x']") == []


def test_ranks_are_side_by_side_in_light_and_dark(browser, show):
    show(job(0), job(1, spike=70 * MiB), job(2))
    assert "The outlier is rank 1" in texts(browser, "#processes p")[0]
    assert {"rank 0", "rank 1, live", "rank 2"} < set(texts(browser, "#timeline .legendtext"))
    assert "90.0 MiB" in texts(browser, "#moment")[0]
    click(browser, "#processes button", "rank 2")
    assert "50.0 MiB" in texts(browser, "#moment")[0]

    def ink_and_paper():
        label, body = find(browser, "#flame text")[0], find(browser, "body")[0]
        return label.value_of_css_property("fill"), body.value_of_css_property("background-color")

    light = ink_and_paper()
    dark = [{"name": "prefers-color-scheme", "value": "dark"}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": dark})
    wait(browser, lambda: all(map(str.__ne__, light, ink_and_paper())))


def test_page_of_an_empty_recording_loads(browser, show):
    show(Script())
    assert texts(browser, "#moment")[0].startswith("Who holds 0 B")


def test_without_plotly_the_tables_work_and_the_lack_is_told(browser, show, monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.files", lambda package: [])
    show(job())
    click(browser, "#groupings button", "library")
    assert texts(browser, "#holders td:nth-child(4)") == ["cupy", "torch"]
    assert "plotly is missing" in texts(browser, "p.warning")[0]
    assert "pip install plotly" in capsys.readouterr().err
