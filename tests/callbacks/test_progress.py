import io
import os
import re
import sys
import threading

import pytest

from tests.callbacks.records import fit, play, record, start

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


def lines_for(records, capsys):
    play(records, progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "\r" not in err and "\x1b" not in err
    return err.splitlines()


def test_a_log_file_gets_the_plan_each_epoch_and_the_end(capsys):
    assert lines_for(fit(0, 8, epochs=2), capsys) == [
        "abreast: 1 CPU process",
        "epoch 1/2  step 4  loss 0.2500  val_loss 0.5000  time 4 s  samples/s 8  lr 1.00e-01",
        "epoch 2/2  step 8  loss 0.1250  val_loss 0.2500  time 4 s  samples/s 8  lr 1.00e-01",
        "finished at step 8 after 8 s",
    ]


def test_a_long_epoch_reports_twice_a_minute_with_the_time_left(capsys):
    lines = lines_for(fit(0, 100, batches=100, epochs=3), capsys)
    assert lines[1:4] == [
        "epoch 1/3   30/100  loss 0.0333  lr 1.00e-01  8 samples/s  1:10 left, 4:30 in all",
        "epoch 1/3   60/100  loss 0.0167  lr 1.00e-01  8 samples/s  0:40 left, 4:00 in all",
        "epoch 1/3   90/100  loss 0.0111  lr 1.00e-01  8 samples/s  0:10 left, 3:30 in all",
    ]
    assert lines[4].endswith("time 1 min 40 s  samples/s 8  lr 1.00e-01  left 3:20")


@pytest.mark.parametrize(
    ("first", "totals", "expected"),
    [
        (0, {"steps": 50}, "30/50 .* 0:20 left$"),
        (40, {"epochs": 2}, " 70/100 .* 0:30 left, 2:10 in all$"),
        (0, {"epochs": 2, "steps": 120}, " 30/100 .* 1:10 left, 1:30 in all$"),
    ],
)
def test_the_time_left_follows_the_totals_and_a_resume(capsys, first, totals, expected):
    assert re.search(expected, lines_for(fit(first, first + 30, batches=100, **totals), capsys)[1])


def test_a_fit_with_no_data_counts_steps(capsys):
    records = fit(0, 30, batches=100, steps=50, has_epochs=False)
    records[0]["batches"] = None
    assert re.fullmatch(r"step  30/50  loss 0.0333  lr 1.00e-01  \d+ steps/s  0:20 left", lines_for(records, capsys)[1])


def test_a_stream_has_no_time_left_until_one_epoch_has_shown_its_length(capsys):
    records = fit(0, 80, batches=40, epochs=2)
    records[0]["batches"] = None
    lines = lines_for(records, capsys)
    assert lines[1].endswith("samples/s") and re.search("30/40 .* 0:10 left$", lines[3])


def test_thousands_of_short_epochs_and_events_take_few_lines_and_the_last_is_shown(capsys):
    records = []
    for one in fit(0, 4321, batches=1, pace=0.001, epochs=4321):
        records.append(one)
        if one["kind"] == "epoch":
            records += [{**one, "kind": "event", "name": name, "message": name} for name in ("skip", "checkpoint")]
    lines = lines_for(records, capsys)
    assert len(lines) < 70
    assert lines[-4].startswith("epoch 4321/4321")
    assert sorted(lines[-3:-1]) == ["step 4,321: checkpoint", "step 4,321: skip (4,321 so far)"]


def test_an_epoch_that_was_held_back_is_not_shown_after_a_newer_row(capsys):
    *records, end = fit(0, 74, pace=0.001, steps=74)
    lines = lines_for([*records, {**end, "kind": "validation", "values": {"loss": 0.5}}, end], capsys)
    assert [line.split()[3] for line in lines[-3:-1]] == ["40", "74"]


def test_matrices_and_control_characters_stay_off_the_screen(capsys):
    values = {"loss": float("nan"), "a\x1b[2J\nb": 1.0, "critic/loss": 2.0}
    values |= {f"confusion/{a}/{b}": 3.0 for a in "01" for b in "01"}
    lines = lines_for([start(), record("validation", 1, values=values)], capsys)
    assert lines[1].startswith(r"epoch 1  step 1  loss nan  a\x1b[2J\nb 1.0000  critic/loss 2.0000  time")


def test_a_failed_fit_says_how_far_it_got(capsys):
    assert lines_for(fit(0, 3, end=False), capsys)[-1] == "ended early, after step 3"


def overwritten(row):
    """What a terminal shows of a row whose carriage returns go back to its start."""
    shown = ""
    for text in row.split("\r"):
        shown = text + shown[len(text) :]
    return shown.rstrip()


@pytest.mark.parametrize(("columns", "encoding"), [(12, "utf-8"), (60, "utf-8"), (120, "utf-8"), (120, "ascii")])
def test_a_terminal_gets_one_redrawn_line_that_never_wraps(monkeypatch, columns, encoding):
    fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, bytes([24, 0, columns, 0, 0, 0, 0, 0]))
    received = bytearray()

    def watch():
        while b"finished" not in received:
            received.extend(os.read(screen, 4096))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with open(terminal, "w", encoding=encoding) as stream, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", stream)
        play(fit(0, 8, epochs=2), progress=True)
        watcher.join(60)
    os.close(screen)
    rows = re.sub(r"\x1b\[\d+m", "", received.decode(encoding)).split("\r\n")
    staying = [row.split("\r")[-1] for row in rows]
    drawn = [status for row in rows for status in row.split("\r")[:-1]]
    passing = [status.rstrip() for status in drawn if status.strip()]
    assert [overwritten(row) for row in rows] == staying
    assert [line.split()[0] for line in staying if line] == ["abreast:", "epoch", "1/2", "2/2", "finished"]
    assert len(passing) >= 8 and max(map(len, drawn)) < columns
    if columns == 120:
        bar = "━" * 12 + "─" * 12 if encoding == "utf-8" else "#" * 12 + "-" * 12
        assert f"epoch 1/2  {bar}  2/4  loss 0.5000  lr 1.00e-01  8 samples/s  0:02 left, 0:06 in all" in passing
    if columns == 60:
        assert "epoch 1/2  2/4  loss 0.5000  0:02 left, 0:06 in all" in passing
        assert staying[1:3] == [
            "  epoch     step     loss  val_loss     time  samples/s",
            "    1/2        4   0.2500    0.5000      4 s          8",
        ]


def test_braces_in_a_name_stay_text_and_no_color_leaves_out_every_escape(monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys, "stderr", stream)
    play([start(batches=4), record("step", 1, batch=1, samples=8, values={"{bar}{": 1.0})], progress=True)
    assert "#-" in stream.getvalue() and "{bar}{ 1.0000" in stream.getvalue() and "\x1b" not in stream.getvalue()


def test_a_notebook_gets_one_output_that_is_updated_in_place(tmp_path):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    pytest.importorskip("ipykernel")
    source = """
from tests.callbacks.records import fit, play
play(fit(0, 500, batches=1, pace=0.01, epochs=500, plan="<b>plan</b>"), progress=True)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    nbclient.NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    (output,) = notebook.cells[0].outputs
    lines = output.data["text/plain"].splitlines()
    assert len(lines) <= 32 and lines[0] == "abreast: <b>plan</b>" and lines[-2].startswith("500/500")
    assert "&lt;b&gt;plan" in output.data["text/html"]


def test_steps_with_a_weight_show_tokens_and_the_time_left_to_their_total(capsys):
    records = fit(40, 100, batches=100, tokens=300_000)
    for each in records:
        each.update({"weight": 2000.0, "tokens": 2000.0 * each["step"]} if each["kind"] == "step" else {})
    lines = lines_for(records, capsys)
    assert lines[1].endswith("8 samples/s  2k tokens/s  140k/300k tokens  0:30 left, 1:20 in all")
    assert lines[3].endswith("samples/s 8  tokens/s 2k  lr 1.00e-01  total tokens 200k/300k  left 0:50")
