"""Which inputs `--capture` keeps, and what it does when the disk is full, slow or gone."""

import asyncio
import fcntl
import os
import random
import shutil
from datetime import UTC, datetime

import pytest

from berth.capture_names import name_at
from berth.engine.capture import recorder, writer
from berth.engine.capture.folder import CaptureFolder, prepare_capture_folder
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.repository.layout import Repository
from berth.repository.promoting import start_trial
from tests.support.checkpoints import constant_output, make_checkpoint
from tests.support.commands import json_lines
from tests.support.disks import fill, small_disk  # noqa: F401
from tests.support.releases import publish_copy
from tests.support.serving import ask, export_to, open_engine, predictor, wait_until

TEXTS = ["the news", "sport", "rain and wind", "a match", "it is good", "the weather is bad"]
LINE = b"%099d\n" % 0


@pytest.fixture
def folder(tmp_path):
    prepare_capture_folder(str(tmp_path / "captured"))
    return tmp_path / "captured"


def captured(folder):
    return [row for path in sorted(folder.rglob("*.jsonl")) for row in json_lines(path.read_text())]


def sizes(folder):
    return [path.stat().st_size for path in sorted(folder.rglob("*.jsonl"))]


def count(engine, name="captured_inputs", model="topics", **labels):
    labels |= {"model": model, "version": "1"}
    return engine.metrics.registry.get_sample_value(f"berth_{name}_total", labels)


def ask_and_await(engine, inputs, outcome, total, model="topics"):
    """The event loop, which makes the lines, stays open until they are counted."""

    async def scenario():
        assert len(await ask(engine, model, inputs)) == len(inputs)
        await asyncio.to_thread(
            wait_until, lambda: count(engine, model=model, outcome=outcome) == total
        )

    asyncio.run(scenario())


def test_a_share_is_drawn_for_each_input(tiny_repo, folder, monkeypatch):
    monkeypatch.setattr(recorder, "random", random.Random(0).random)
    with open_engine(tiny_repo, "topics", capture=str(folder), capture_share=0.25) as engine:
        predictor(engine, "topics")(list(map(str, range(400))))
    rows = captured(folder)
    assert 70 < len(rows) < 130
    assert all(row["text"] == str(row["index"]) for row in rows)


def test_an_unsure_result_is_counted_and_always_kept_with_no_label(tiny_repo, folder):
    with open_engine(tiny_repo, "topics", "nli", capture=str(folder), capture_share=0) as engine:
        predict = predictor(engine, "topics")
        confidences = sorted(result["confidence"] for result in predict(TEXTS))
        assert count(engine, "thresholded_results") is count(engine, "unsure_results") is None
        predict(TEXTS, threshold=0)
        assert (count(engine, "thresholded_results"), count(engine, "unsure_results")) == (6, 0)
        results = predict(TEXTS, threshold=sum(confidences[1:3]) / 2)
        assert (count(engine, "thresholded_results"), count(engine, "unsure_results")) == (12, 2)
        predictor(engine, "nli")("a", labels=["x", "y"], threshold=1)
        assert count(engine, "unsure_results", "nli") == 1
    kept = [(r["text"], r["label"], r["model_label"], r["reasons"]) for r in captured(folder)]
    unsure = [(t, r["label"]) for t, r in zip(TEXTS, results, strict=True) if r["unsure"]]
    assert kept[1:] == [(text, None, label, ["unsure"]) for text, label in unsure]


def test_a_model_with_one_output_says_no_and_is_not_unsure(tmp_path, repo, folder):
    recipe = {"id2label": {0: "spam"}, "num_labels": 1, "edit": constant_output(1.0)}
    export_to(repo, make_checkpoint(tmp_path / "spam", **recipe), task="classification")
    with open_engine(repo, capture=str(folder)) as engine:
        for threshold in (0.5, 0.9):
            predictor(engine, "spam")("a", threshold=threshold)
    kept = [(row["label"], row["reasons"]) for row in captured(folder)]
    assert kept == [("spam", ["sample"]), ("not spam", ["sample"])]


@pytest.mark.parametrize(
    ("shadow", "has_capacity", "share", "reasons"),
    [
        ("stars", True, 0, ["shadow"]),
        ("stars", True, 1, ["sample", "shadow"]),
        ("stars", False, 1, ["sample"]),
        ("score", True, 1, ["sample"]),
        ("score", True, 0, None),
    ],
)
def test_an_input_on_which_a_shadow_differs_is_kept_once(
    tiny_repo, repo, folder, shadow, has_capacity, share, reasons
):
    publish_copy(repo, tiny_repo / "score/1")
    publish_copy(repo, tiny_repo / shadow / "1", staged=True)
    start_trial(Repository(repo), "model", 2, 0)

    async def scenario():
        results = await ask(engine, "model", ["a", "b"])
        await asyncio.gather(*engine._shadows._copies)
        return results

    with open_engine(repo, capture=str(folder), capture_share=share) as engine:
        engine._shadows._has_spare_capacity = lambda: has_capacity
        results = asyncio.run(scenario())
    rows = captured(folder)
    expected = [(result, 1, reasons) for result in results] if reasons else []
    assert [(row["result"], row["version"], row["reasons"]) for row in rows] == expected
    for row in rows:
        other = row.get("shadow_version"), row.get("shadow_result", {}).get("score")
        assert other == ((2, pytest.approx(4.7)) if "shadow" in reasons else (None, None))


def test_an_input_that_awaits_its_shadow_is_kept_when_the_server_stops(tiny_repo, repo, folder):
    for is_staged in (False, True):
        publish_copy(repo, tiny_repo / "score/1", staged=is_staged)
    start_trial(Repository(repo), "model", 2, 0)
    with open_engine(repo, capture=str(folder)) as engine:
        predictor(engine, "model")("a")  # Its event loop ends before the copy starts.
    assert [row["text"] for row in captured(folder)] == ["a"]


def test_inputs_are_dropped_while_the_folder_is_gone(tiny_repo, folder, caplog):
    with open_engine(tiny_repo, "topics", capture=str(folder)) as engine:
        ask_and_await(engine, ["one"], "written", 1)
        shutil.rmtree(folder)
        ask_and_await(engine, ["two", "three"], "dropped", 2)
        ask_and_await(engine, ["four"], "dropped", 3)
        assert not folder.exists()
        folder.mkdir()
        ask_and_await(engine, ["five"], "written", 2)
    assert [row["text"] for row in captured(folder)] == ["five"]
    assert caplog.text.count(f"not being captured in {folder}: No such file or directory") == 1


def test_a_full_disk_gets_no_half_line_and_no_empty_file(tiny_repo, small_disk):  # noqa: F811
    long = ["a" + " " * 20_000]
    with open_engine(tiny_repo, "topics", "nli", capture=str(small_disk)) as engine:
        ask_and_await(engine, ["one"], "written", 1)
        fill(small_disk, leaving=8192)
        for model in ("topics", "nli"):
            ask_and_await(engine, long, "dropped", 1, model)
        (small_disk / "filler").unlink()
        ask_and_await(engine, ["two"], "written", 2)
    assert [row["text"] for row in captured(small_disk)] == ["one", "two"]
    assert len(sizes(small_disk)) == 1


def test_requests_that_wait_for_the_event_loop_are_bounded_in_bytes(tiny_repo, folder, monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_WAITING_BYTES", 25_000)
    monkeypatch.setattr(recorder, "_DELAY_SECONDS", 600)

    async def scenario():
        for _ in range(5):
            await ask(engine, "topics", [" " * 10_000 + "news"])

    with open_engine(tiny_repo, "topics", capture=str(folder)) as engine:
        asyncio.run(scenario())
    assert (
        len(captured(folder))
        == count(engine, outcome="written")
        == 5 - count(engine, outcome="dropped")
        <= 3
    )


def test_a_disk_that_hangs_holds_up_no_request_and_no_stop(tiny_repo, folder, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_WAITING_BYTES", 1)
    monkeypatch.setattr(writer, "_CLOSE_SECONDS", 0.01)
    with (folder / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open_engine(tiny_repo, "topics", capture=str(folder)) as engine:
            ask_and_await(engine, TEXTS, "dropped", 5)
            ask_and_await(engine, TEXTS, "dropped", 11)
        assert not captured(folder)
    wait_until(lambda: count(engine, outcome="written") == 1)


def test_a_line_that_no_file_can_hold_is_dropped(tiny_repo, folder):
    with open_engine(tiny_repo, "topics", capture=str(folder), capture_max_size="1MB") as engine:
        ask_and_await(engine, ["a" + " " * 70_000, "b"], "dropped", 1)
    assert [row["text"] for row in captured(folder)] == ["b"]


def append(folder, lines=1, model="busy"):
    """As a process that has just started. A file holds 10 lines, and the folder 160."""
    return sum(CaptureFolder(folder, 16_000).append(model, "task", LINE * lines))


def test_the_busiest_model_loses_its_oldest_files_and_nothing_else_is_deleted(folder):
    append(folder, 25, "quiet")
    append(folder, 10)
    [first] = (folder / "busy/task").iterdir()
    corrected = shutil.copy(first, first.with_name("corrected.jsonl"))
    workers = [CaptureFolder(folder, 16_000) for _ in range(3)]
    for turn in range(150):
        assert sum(workers[turn % 3].append("busy", "task", LINE * 3)) == 3
        assert sum(sizes(folder)) <= 16_000 + corrected.stat().st_size
    assert sum(sizes(folder)) > 14_000
    assert sizes(folder / "quiet") == [1000, 1000, 500]
    assert not first.exists()


def test_files_that_a_person_removed_make_room(folder):
    worker = CaptureFolder(folder, 16_000)
    for model in ("old", "new"):
        assert sum(worker.append(model, "task", LINE * 150)) == 150
        shutil.rmtree(folder / "old", ignore_errors=True)
    assert sum(sizes(folder)) == 15_000


def test_a_new_file_follows_yesterdays_and_one_that_a_crash_cut_short(folder):
    append(folder)
    [path] = folder.rglob("*.jsonl")
    path.rename(path.with_name(name_at(datetime(2020, 1, 1, tzinfo=UTC))))
    append(folder, 2)
    os.truncate(max(folder.rglob("*.jsonl")), 150)
    append(folder, 3)
    assert sizes(folder) == [100, 150, 300]


def test_a_file_is_made_private_again_before_more_is_written(folder):
    append(folder)
    [path] = folder.rglob("*.jsonl")
    path.chmod(0o664)
    append(folder)
    assert (path.stat().st_mode & 0o777, sizes(folder)) == (0o600, [200])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capture": ""}, "--capture is empty"),
        ({"capture_share": 0.5}, "--capture-share needs --capture"),
        ({"capture_max_size": "5GB"}, "--capture-max-size needs --capture"),
        ({"capture": "a", "capture_share": 10}, "from 0 to 1, not 10"),
        ({"capture": "a", "capture_share": float("nan")}, "from 0 to 1, not nan"),
        ({"capture": "a", "capture_max_size": "500"}, "1MB or more"),
        ({"capture": "a", "capture_max_size": "lots"}, "not 'lots'"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(BerthError, match=message):
        Settings(**settings)
