"""symmem view: the files that it reads, and its page in a real browser."""

import dataclasses
import gzip
import html
import json
import os
import re
import shutil
import subprocess

import pytest

import symmem
from symmem._cli import main
from symmem._traces import chart, trace_file
from tests.support import ROOT

#: Written by symmem 0.1.0. Never change it: every release must open it whole.
VERSION_1 = ROOT / "tests/diagnostics/trace-v1.json"

MARKUP = "</script><img src=x onerror=alert(1)>\"'&amp;"


def view(*traces, page):
    assert main(["view", *map(str, traces), "-o", str(page)]) == 0
    return page.read_text()


def test_version_1_opens_whole():
    contents = trace_file.read(VERSION_1)
    header = contents.header
    assert (header.rank, header.track, header.error) == (1, "all", "OutOfMemoryError")
    assert header.peak_bytes == 7168 == max(c.active for c in chart.columns(contents))
    assert [(each.name, each.peak_bytes, each.error) for each in contents.phases] == [
        ("forward", 7168, None),
        ("log_probs", 3072, "OutOfMemoryError"),
    ]
    assert [
        (each.site, each.nbytes, each.id > 0, each.persistent, each.released, each.last_use)
        for each in contents.buffers
    ] == [
        ("train.py:3", 1024, True, True, False, None),
        ("train.py:5", 4096, True, False, True, "train.py:6"),
        ("train.py:6", 1024, False, False, True, None),
        ("train.py:7", 1024, False, False, True, None),
        ("train.py:10", 2048, True, False, False, None),
    ]
    assert {each.holder for each in contents.buffers} == {None}
    fullest = max(chart.columns(contents), key=lambda column: column.active)
    assert (fullest.idle, chart.columns(contents)[-1].unreleased) == (5120, 2048)


@pytest.mark.parametrize(
    "resaved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(":4096,", ":4096.0,").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(),
        lambda text: text.replace('"rank"', '"added_later": 1, "rank"').encode(),
    ],
)
def test_a_trace_may_be_saved_again_by_other_tools(tmp_path, resaved):
    (path := tmp_path / "trace").write_bytes(resaved(VERSION_1.read_text()))
    assert trace_file.read(path) == trace_file.read(VERSION_1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[: len(data) // 2], "is cut short"),
        (lambda data: gzip.compress(data)[:-30], "is cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"\x89PNG\r\n", "is not a symmem trace"),
        (lambda data: b"[" * 100_000, "is not a symmem trace"),
        (lambda data: b'{"traceEvents": []}', "is not a symmem trace"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "has trace format 2"),
        (lambda data: data.replace(b'"nbytes":4096', b'"nbytes":"<b>"'), "nbytes is '<b>'"),
        (lambda data: data.replace(b'"nbytes":4096', b'"nbytes":-1'), "nbytes is -1"),
        (lambda data: data.replace(b'"duration": ', b'"duration": NaN, "x": '), "duration is nan"),
        (lambda data: data.replace(b'"site"', b'"place"'), "'site' is missing"),
        (lambda data: data.replace(b'"ph":"e"', b'"ph":"M"', 1), "lacks its beginning or its end"),
        (lambda data: data.replace(b'"cat":"level"', b'"cat":"other"'), "unknown kind"),
    ],
)
def test_a_bad_file_gets_a_clear_error_and_no_page(tmp_path, capsys, spoil, message):
    (bad := tmp_path / "bad.json").write_bytes(spoil(VERSION_1.read_bytes()))
    assert main(["view", str(VERSION_1), str(bad), "-o", str(tmp_path / "page.html")]) == 1
    error = capsys.readouterr().err
    assert error.startswith(f"symmem: {bad} ")
    assert message in error
    assert list(tmp_path.iterdir()) == [bad]


def test_missing_files_empty_traces_and_overwriting(tmp_path, capsys):
    with symmem.record() as trace:
        pass
    trace.save(path := tmp_path / "empty.json")
    assert main(["view", str(tmp_path / "absent.json")]) == 1
    assert "absent.json" in capsys.readouterr().err
    assert main(["view", str(path), "-o", str(path)]) == 1
    assert "would overwrite the trace" in capsys.readouterr().err
    assert "Nothing was allocated" in view(path, page=tmp_path / "page.html")


def test_the_page_names_holders_and_puts_the_users_lines_first(tmp_path):
    library, kept = {"symmem": symmem}, []
    source = compile("make = lambda n: symmem.empty(n)", "/env/site-packages/lib.py", "exec")
    exec(source, library)
    with symmem.record() as trace:
        kept.append(library["make"](1000))
        kept.append(symmem.empty(1))
        with symmem.capture_stacks():
            library["make"](2)
        dropped = symmem.empty(3)
    del dropped
    trace.save(path := tmp_path / "trace.json")
    holders = [each.holder and each.holder.split()[3] for each in trace_file.read(path).buffers]
    assert holders == ["kept[*]", "kept[*]", None, None]

    text = view(path, page=tmp_path / "page.html")
    assert re.search(r">local kept\[\*\] of \w+\(\) at test_view\.py:\d+</code></td><td>2<", text)
    rows = text.partition('<table class="sites">')[2]
    files = re.findall(r"<tr><td><code[^>]*>(\w+)\.py", rows)
    assert files == ["test_view", "test_view", "test_view", "lib"]
    assert rows.count("<small>in <code") == 1


def test_a_folder_of_traces(tmp_path, capsys):
    (folder := tmp_path / "run [1]").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "notes.txt").write_text("")
    (folder / "._a.json").write_bytes(b"\0\5")
    arguments = ["view", str(folder), "-o", str(folder / "page.html")]
    assert main(arguments) == 1
    assert f"the folder {folder} has no symmem trace" in capsys.readouterr().err

    (folder / "a.JSON").write_bytes(VERSION_1.read_bytes())
    (folder / "b.json.gz").write_bytes(gzip.compress(VERSION_1.read_bytes()))
    text = view(folder, folder / "a.JSON", page=folder / "page.html")
    assert re.findall('"file">(.*?)<', text) == ["a.JSON", "b.json.gz"]
    assert f"Skipped {folder / 'config.json'}" in capsys.readouterr().err

    (folder / "c.json").write_bytes(VERSION_1.read_bytes()[:500])
    assert main(arguments) == 1
    assert "c.json is cut short" in capsys.readouterr().err


@pytest.fixture
def browser(tmp_path):
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    return [
        found,
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]


# The page allows no script but its own, so this looks at it from a frame around it.
PROBE = """<iframe src="page.html" width="1100" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const plot = page.querySelector(".plot"), box = plot.getBoundingClientRect();
  plot.dispatchEvent(new PointerEvent("pointermove", {clientX: box.right - 0.1}));
  document.querySelector("pre").textContent = JSON.stringify({
    headings: all("h2").map((each) => each.innerText),
    phases: all(".phase").map((each) => [each.textContent, each.title]),
    sites: all(".sites td:first-child > code").map((each) => each.title),
    holders: all(".holders td:first-child").map((each) => each.innerText),
    marks: all(".sites mark").map((each) => each.innerText),
    areas: [...plot.querySelectorAll("path")].map((each) => each.getBoundingClientRect().height),
    readout: plot.querySelector("output").innerText,
    foreign: all("img, [src], [href], [onerror]").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


def test_the_page_in_a_browser(tmp_path, browser):
    sample = trace_file.read(VERSION_1)
    texts = dict.fromkeys(["site", "dtype", "device", "last_use", "last_operation"], MARKUP)
    marked_up = trace_file.Contents(
        dataclasses.replace(sample.header, rank=2, error=MARKUP),
        sample.levels,
        [dataclasses.replace(sample.phases[0], name=MARKUP, error=MARKUP)],
        [
            dataclasses.replace(sample.buffers[1], stack=[MARKUP, MARKUP], **texts),
            dataclasses.replace(sample.buffers[4], holder=f"held by {MARKUP}", **texts),
        ],
    )
    trace_file.write(marked_up, str(second := tmp_path / "<img src=x>.json"))
    view(second, VERSION_1, page=tmp_path / "page.html")
    (tmp_path / "probe.html").write_text(PROBE)

    command = [*browser, "--allow-file-access-from-files", "--dump-dom"]
    done = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(html.unescape(done.stdout.partition("<pre>")[2].partition("</pre>")[0]))
    assert seen["headings"] == ["Rank 1", "Rank 2"]
    assert [name for name, _ in seen["phases"]] == ["forward", "log_probs", MARKUP]
    assert seen["phases"][2][1].endswith(f"raised {MARKUP}")
    assert (seen["sites"][0], seen["sites"][-1]) == ("train.py:5", MARKUP)
    assert {"1 idle", "1 unreleased"} == set(seen["marks"])
    assert seen["holders"] == [MARKUP]
    assert len(seen["areas"]) == 4
    assert min(seen["areas"]) > 0
    assert "active 3.0 KiB" in seen["readout"]
    assert "unreleased 2.0 KiB" in seen["readout"]
    assert seen["foreign"] == seen["overflow"] == 0


def test_traces_of_one_name_are_told_apart_by_their_folders(tmp_path, capsys):
    for folder in ("before", "after"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rank0.json").write_bytes(VERSION_1.read_bytes())
    folders = [str(tmp_path / "before"), str(tmp_path / "after")]
    assert main(["view", *folders, "-o", str(page := tmp_path / "page.html")]) == 0
    assert all(f"{folder}/rank0.json" in page.read_text() for folder in folders)
    assert main(["view", *folders, "-o", f"{tmp_path}/new/"]) == 1
    assert "a folder; name the page's file" in capsys.readouterr().err
