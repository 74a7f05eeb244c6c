"""The live page, in headless Chromium. SCREENSHOTS names a directory for screenshots."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from streamdet_tools import learn
from support.monitoring import Monitor
from support.prerequisites import skip_or_fail
from support.processes import COMMAND, find_free_port, make_messages, push_payloads, wait_until

pytestmark = pytest.mark.slow

DESKTOP_WIDTH, PHONE_WIDTH, START_TIME = 1280, 390, 1.79e9
CHANNELS = ["speed", "current", "pressure", "flow", "temperature", "vibration"]
DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
ARE_NAMES_WHOLE = """
return [...document.querySelectorAll(".name")].every(e => e.scrollWidth <= e.clientWidth + 1);
"""
IS_CHART_ON_SCREEN = """
const {top, bottom} = document.querySelector("canvas").getBoundingClientRect();
return top >= 0 && bottom <= innerHeight;
"""
HTML_NAME = '<script>document.title="run"</script><img src=x onerror="document.title=`run`">'
COUNT_SIGNAL_PIXELS = """
const canvas = document.querySelectorAll("canvas")[arguments[0]];
const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
let count = 0;
for (let k = 0; k < data.length; k += 4) count += data[k + 2] > data[k] + 60 && data[k + 3] > 99;
return count;
"""


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        skip_or_fail("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = [
        "headless",
        "window-size=1280,1130",
        "disable-background-networking",
        "no-proxy-server",
    ]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return browser.execute_script(script, selector)


def save_screenshot(browser, name):
    if directory := os.environ.get("SCREENSHOTS"):
        browser.save_screenshot(f"{directory}/{name}.png")


def click(browser, selector):
    wait_until(
        lambda: (
            (found := browser.find_elements(By.CSS_SELECTOR, selector)) and found[0].is_displayed()
        )
    )
    browser.find_element(By.CSS_SELECTOR, selector).click()


def confirm_dialog(browser):
    click(browser, "#confirm")
    wait_until(lambda: not browser.find_element(By.ID, "dialog").is_displayed())


def get_states(browser):
    return dict(
        zip(
            *(get_texts(browser, f"#streams span:{x}-child") for x in ("first", "last")),
            strict=True,
        )
    )


def get_chart_label(browser):
    """It names the channels that are drawn, and the times."""
    return browser.execute_script("return document.querySelector('canvas')?.ariaLabel") or ""


def open_page(browser, url, width):
    metrics = {"width": width, "height": 900 if width > 900 else 800, "mobile": width < 900}
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        metrics | {"deviceScaleFactor": 1, "screenWidth": width, "screenHeight": metrics["height"]},
    )
    browser.get("about:blank")
    browser.get_log("browser")
    browser.get(url)


def check_page(browser, url):
    assert browser.title.endswith("streamdet") and len(get_texts(browser, "script, img")) == 1
    lines = [line for line in browser.get_log("browser") if line["level"] == "SEVERE"]
    assert [line for line in lines if line["source"] != "network"] == []
    resources = browser.execute_script("return performance.getEntriesByType('resource')")
    assert all(entry["name"].startswith(url) for entry in resources)
    assert browser.execute_script("return document.documentElement.scrollWidth <= screen.width")


def test_a_fleet_is_searchable_and_its_rows_keep_still(browser, engines, episode):
    engine, address = engines.start_with_zmq_source(
        "[http]\nport = 0\n[limits]\nsilent_seconds = 999\n"
    )
    fleet = [{"stream": f"pump-{number}", "samples": 0.0} for number in range(9999, -1, -1)]
    push_payloads(address, [*fleet, b"?", *make_messages(HTML_NAME, episode[:1100])])
    engine.read_events(1)
    open_page(browser, engine.url, DESKTOP_WIDTH)
    wait_until(lambda: get_texts(browser, "#figures dd")[:2] == ["10,001", "1"])
    states = get_states(browser)
    assert len(states) == 100 and re.fullmatch(f"rough.*, since {DATE}", states[HTML_NAME])
    assert get_texts(browser, "#health") == ["1 alarm"]
    assert get_texts(browser, "#troubles span") == ["bad messages", "1"]

    browser.find_element(By.ID, "filter").send_keys("PUMP-1", Keys.TAB)
    wait_until(lambda: get_texts(browser, "#streams .name")[:2] == ["pump-1", "pump-10"])
    wait_until(lambda: "filter=PUMP-1" in browser.current_url)
    browser.refresh()
    wait_until(lambda: get_texts(browser, "#streams .name")[:1] == ["pump-1"])

    open_page(browser, engine.url, DESKTOP_WIDTH)
    names = wait_until(lambda: get_texts(browser, "#streams .name"))
    browser.find_element(By.ID, "filter").send_keys(Keys.TAB, Keys.TAB)
    push_payloads(address, make_messages("pump-9950", episode[1:1100], first=1))
    wait_until(lambda: get_texts(browser, "#health") == ["2 alarms"])
    assert get_texts(browser, "#streams .name") == names
    browser.execute_script("document.activeElement.blur()")
    wait_until(lambda: "pump-9950" in get_texts(browser, "#streams .name")[:2])
    save_screenshot(browser, "fleet")
    check_page(browser, engine.url)


def simulate_machine(count, seed):
    noise = np.random.default_rng(seed).normal(size=(count, len(CHANNELS)))
    return 20 + lfilter([1], [1, -0.8], noise, axis=0)


@pytest.fixture(scope="module")
def machine_detector():
    frame = pd.DataFrame(simulate_machine(6000, 0), columns=CHANNELS)
    return learn(frame, rate=1, kind="ar")


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_the_console_with_mqtt_and_across_a_sigkill(
    browser, broker, engines, machine_detector, width, tmp_path
):
    machine_detector.save(tmp_path / "machine.detector")
    (tmp_path / "token").write_text("secret")
    config = f"""
        source = [{{type = "mqtt", url = "{broker.url}", topic = "plant/#"}}]
        state = {{path = "state"}}
        http = {{port = {find_free_port()}, token_file = "token"}}
        limits = {{silent_seconds = 999}}
        [[detector]]
        file = "machine.detector"
    """
    pump, other, dead = (f"plant/hall-2/line-7/cooling-circuit/pump-{k}/telemetry" for k in "123")

    def publish(topic, index, samples):
        message = {"index": index, "time": START_TIME + index, "samples": samples.tolist()}
        broker.publish(topic, [message], lambda x: json.dumps(x).replace("NaN", "null"))

    def simulate_change(seed, channel):
        samples = simulate_machine(1500, seed)
        samples[600:900, channel] += 30
        return samples

    engine = engines.start(config)
    publish(pump, 0, simulate_change(1, 5))
    publish(other, 0, simulate_change(2, 1)[:800])
    publish(dead, 0, np.full((500, len(CHANNELS)), np.nan))
    open_page(browser, engine.url, width)
    wait_until(lambda: len(get_texts(browser, "#episodes li")) == 2 and dead in get_states(browser))
    wait_until(lambda: get_states(browser)[dead].startswith("degraded (missing)"))
    assert get_states(browser)[pump] == "normal"
    assert re.fullmatch(f".* in current, since {DATE}", get_states(browser)[other])
    assert get_texts(browser, "#health")[0].startswith("1 alarm; ")
    assert browser.execute_script(ARE_NAMES_WHOLE)

    click(browser, "#episodes li:last-child a")
    label = wait_until(lambda: (x := get_chart_label(browser)).startswith("vibration, ") and x)
    assert re.search(f"from {DATE} to {DATE}", label) and browser.execute_script(IS_CHART_ON_SCREEN)
    assert browser.execute_script(COUNT_SIGNAL_PIXELS, 0) > 500
    click(browser, "#episodes li:last-child .accept")
    click(browser, "#confirm")
    wait_until(lambda: "token" in get_texts(browser, "#dialog-error")[0])
    save_screenshot(browser, f"dialog-{width}")
    browser.find_element(By.NAME, "token").send_keys("secret")
    confirm_dialog(browser)
    click(browser, "#episodes li:first-child .acknowledge")
    wait_until(lambda: "(1 acknowledged)" in get_texts(browser, "#health")[0])
    engine.wait_for_checkpoint(lambda: broker.publish("plant/other", [b"?"], bytes))
    events = get_texts(browser, "#events li")

    engine.process.kill()
    wait_until(lambda: "does not answer" in get_texts(browser, "#health")[0])
    publish(pump, 1500, simulate_change(3, 5))
    engine = engines.start(config)
    wait_until(lambda: "(1 acknowledged)" in get_texts(browser, "#health")[0])
    browser.refresh()
    wait_until(lambda: get_chart_label(browser) == label)
    assert browser.execute_script(COUNT_SIGNAL_PIXELS, 0) > 500
    assert get_texts(browser, "#events li") == events
    assert "accepted as normal" in get_texts(browser, "#episodes li")[-1]

    publish(pump, 3000, simulate_change(4, 2)[:800])
    wait_until(lambda: " in pressure, since" in get_states(browser)[pump])
    assert len(get_texts(browser, "#episodes li")) == 3
    for button in "later", "zoom-out":
        click(browser, f"figure .{button}")
        label = wait_until(lambda old=label: (x := get_chart_label(browser)) != old and x)
    Select(browser.find_element(By.CSS_SELECTOR, "figure select")).select_by_value("all")
    wait_until(lambda: get_chart_label(browser).startswith(", ".join(CHANNELS)))
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    click(browser, "figure .export")
    [path] = wait_until(lambda: list(tmp_path.glob("*.csv")))
    assert list(pd.read_csv(path).columns) == ["time", *CHANNELS]
    click(browser, "figure .mute")
    confirm_dialog(browser)
    wait_until(lambda: get_states(browser)[pump].endswith(", muted"))
    browser.execute_script("scrollTo(0, 0)")
    save_screenshot(browser, f"console-{width}")
    click(browser, "#decisions .undo")
    wait_until(lambda: len(get_texts(browser, "#decisions li")) == 1)
    save_screenshot(browser, f"lists-{width}")
    check_page(browser, engine.url)


def test_monitor_shows_warming_up_and_silent_streams(browser, broker, tmp_path):
    with Monitor(tmp_path, f"{broker.url}/home/#") as monitor:
        broker.publish("home/new", [21.5])
        samples = simulate_machine(1000, 0)[:, 0].tolist()
        readings = [{"time": START_TIME + k, "power": x} for k, x in enumerate(samples)]
        broker.publish("home/fridge", readings)
        open_page(browser, f"{monitor.url}/#stream=home/new", DESKTOP_WIDTH)
        wait_until(lambda: get_texts(browser, "figure .state") == ["warming up"])
        wait_until(lambda: any("silent for" in x for x in get_states(browser).values()))
        click(browser, "#streams a")
        wait_until(lambda: re.search(f"last sample {DATE}", get_texts(browser, ".remark")[0]))
        assert browser.execute_script(COUNT_SIGNAL_PIXELS, 0) > 500
        save_screenshot(browser, "monitor")
        check_page(browser, monitor.url)


def simulate_site(count=7200):
    """Five days of readings, one a minute. The fridge has stopped, and the flow had a surge."""
    minutes, noise = np.arange(count), simulate_machine(count, 1).T - 20
    daily = np.sin(2 * np.pi * minutes / 1440)
    fridge = (minutes % 55 < 20) * (90 + noise[0]) + 2 + 0.1 * noise[1]
    fridge[-100:] = 2 + 0.1 * noise[1, -100:]
    flow = 40 + 0.4 * noise[2]
    flow[-1500:-1440] += 14
    return {
        "kitchen": {"fridge_watts": fridge},
        "boiler": {"flow": flow, "pressure": 1.6 + 0.01 * noise[3]},
        "office": {"temperature": 21 + daily + 0.05 * noise[4], "humidity": 45 + noise[5]},
    }


def test_an_episode_under_monitor_can_be_linked_to_and_named(browser, broker, tmp_path):
    """Its screenshot is the README's."""
    with Monitor(tmp_path, f"{broker.url}/site/#") as monitor:
        for room, fields in simulate_site().items():
            rows = list(zip(*fields.values(), strict=True))
            first_time = int(time.time()) - 60 * len(rows)
            lines = [
                f"{room} {','.join(f'{key}={x:.3f}' for key, x in zip(fields, row, strict=True))} "
                f"{(first_time + 60 * k) * 10**9}"
                for k, row in enumerate(rows)
            ]
            broker.publish("site/readings", ["\n".join(lines)], str)
        wait_until(lambda: monitor.get_metric("streamdet_samples_total") == 5 * len(rows))
        starts = [event for event in monitor.read_events(3) if event["event"] == "start"]
        surge = next(event for event in starts if "flow" in event["stream"])
        open_page(browser, f"{monitor.url}/#episode={surge['id']}", DESKTOP_WIDTH)
        wait_until(lambda: get_texts(browser, "figcaption a") == [surge["stream"]])
        row = f"#episodes li[data-key='{surge['id']}']"
        click(browser, f"{row} button.name")
        browser.find_element(By.NAME, "label").send_keys("<b>surge</b>")
        confirm_dialog(browser)
        wait_until(lambda: "named <b>surge</b>" in get_texts(browser, row)[0])
        click(browser, f"{row} .undo")
        wait_until(lambda: get_texts(browser, row)[0].count("acknowledged"))
        click(browser, "#streams a")
        wait_until(lambda: get_chart_label(browser))
        click(browser, "figure .zoom-in")
        wait_until(lambda: get_texts(browser, ".remark")[0] == "17 h")
        assert "fridge_watts" in get_texts(browser, "figcaption a")[0]
        save_screenshot(browser, "live-page")
        check_page(browser, monitor.url)


def test_the_demo_opens_its_page(browser, tmp_path):
    opener = f"sh -c 'echo $0 > {tmp_path}/opened' %s"
    demo = subprocess.Popen(
        [*COMMAND, "demo", "--page"],
        stdout=subprocess.PIPE,
        env=os.environ | {"BROWSER": opener},
        # A test run in the background of a script would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        lines = []
        while b"live page" not in (line := demo.stdout.readline()):
            assert line
            lines.append(line)
        assert b"Found all 3 episodes" in b"".join(lines)
        url = re.search(r"http://[\d.:]+\d", line.decode())[0]
        wait_until(lambda: (path := tmp_path / "opened").exists() and url in path.read_text())
        open_page(browser, url, DESKTOP_WIDTH)
        wait_until(
            lambda: (
                len(get_texts(browser, "canvas")) == 2
                and browser.execute_script(COUNT_SIGNAL_PIXELS, 0) > 500
            )
        )
        if os.environ.get("SCREENSHOTS"):
            wait_until(lambda: len(get_texts(browser, "#events li")) > 19)
        save_screenshot(browser, "demo")
        demo.send_signal(signal.SIGINT)
        assert demo.wait(20) == 0
    finally:
        demo.kill()
