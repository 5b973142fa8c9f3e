"""Reading a batch's input, and writing an output that survives an interruption."""

import dataclasses
import gzip
import json

import pytest

from spectre.errors import SetupError
from spectre.serving.batch.results import MARKER_SUFFIX, open_results, result_line, row_ids
from spectre.serving.batch.rows import read_rows
from spectre.serving.errors import ApiError
from spectre.settings import Settings

SETTINGS = Settings("tiny")
REQUESTS = [
    {
        "custom_id": name,
        "method": "POST",
        "url": "/v1/completions",
        "body": {"prompt": prompt, "n": 2},
    }
    for name, prompt in [("a", "café\u2028\x85"), ("b", "two\nlines"), ("c", "🌍")]
]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
CLEAN = "\n".join(LINES) + "\n"
ROWS = read_rows(CLEAN.encode())
SAVED = {
    "Notepad": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "blank lines, and no last line break": ("\n \n" + "\n\n".join(LINES)).encode(),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "commas": ",\n".join(LINES).encode(),
    "a list": json.dumps(REQUESTS).encode(),
    "an indented list": json.dumps(REQUESTS, indent=2).encode(),
    "jq": "\n".join(json.dumps(request, indent=2) for request in REQUESTS).encode(),
    "pandas": CLEAN.replace("/", "\\/").replace(": 2}", ": 2.0}").encode(),
    "no method, and a note": CLEAN.replace('"method": "POST"', '"note": 1').encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_has_the_same_requests(form):
    rows = read_rows(SAVED[form])
    assert [row.request().prompt for row in rows] == [[r["body"]["prompt"]] for r in REQUESTS]
    assert row_ids(rows, SETTINGS) == row_ids(ROWS, SETTINGS)


def changed(**fields):
    return json.dumps(REQUESTS[1] | fields).encode()


@pytest.mark.parametrize(
    ("line", "custom_id", "message"),
    [
        (LINES[1][:-30].encode(), "b", "it is not JSON"),
        (str(REQUESTS[1]).encode(), None, "it is not JSON"),
        (b"[" * 100_000, None, "it is not JSON"),
        (b"7", None, "it is not a JSON object"),
        (LINES[1].replace("two", "twö").encode("cp1252"), "b", "it is not UTF-8"),
        (LINES[1].replace('"b"', '"ö"').encode("cp1252"), "\udcf6", "it is not UTF-8"),
        (changed(custom_id=None), None, "custom_id: "),
        (changed(custom_id=7, method="GET"), 7, "method: "),
        (changed(url="/v1/embeddings"), "b", "url: give /v1/chat/completions or"),
        (changed(body='{"prompt": "a"}'), "b", "body: "),
        (changed(body={"prompt": "a", "temperature": float("nan")}), "b", "temperature: "),
        (changed(body={"prompt": "a" * (8 << 20)}), "b", "body: it is over"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_row_gets_an_error_row_and_spoils_no_other(line, custom_id, message):
    first, bad, last = read_rows(b"\n".join([LINES[0].encode(), line, LINES[2].encode()]))
    assert (first, last) == (ROWS[0], ROWS[2])
    with pytest.raises(ApiError) as caught:
        bad.request()
    written = json.loads(result_line(bad, "1", caught.value))
    assert written["custom_id"] == custom_id
    assert written["response"] == {"status_code": 400, "request_id": "1", "body": None}
    assert written["error"]["error"]["message"].startswith(f"line 2: {message}")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"custom_id,prompt\na,Hello\n", "it has no request .line 1: it is not JSON"),
        (gzip.compress(CLEAN.encode(), mtime=0), "it has no request .* unpacked"),
        (json.dumps(REQUESTS, indent=2)[:-9].encode(), r"it is not JSON: .* line \d+"),
    ],
    ids=["csv", "gzip", "cut list"],
)
def test_what_is_no_batch_file_is_refused_whole(raw, message):
    with pytest.raises(ValueError, match=message):
        read_rows(raw)


def add(results, ids, index, outcome=b"{}"):
    results.add(index, result_line(ROWS[index], ids[index], outcome))


@pytest.fixture
def interrupted(tmp_path):
    """Row 2 was answered, row 1 failed, and row 0 was being written."""
    path, ids = tmp_path / "out.jsonl", row_ids(ROWS, SETTINGS)
    path.write_text("an older result\n")
    with pytest.raises(KeyboardInterrupt), open_results(path, ids) as results:
        assert path.read_text() == "an older result\n"
        results.begin()
        add(results, ids, 2, b'{"run":1}')
        add(results, ids, 1, ApiError("overflow", status=500))
        results.add(0, result_line(ROWS[0], ids[0], b"{}")[:-1])
        raise KeyboardInterrupt
    return path


def test_a_rerun_keeps_whole_answers_and_ends_in_the_inputs_order(interrupted):
    ids = row_ids(ROWS, dataclasses.replace(SETTINGS, max_num_seqs=3, draft_model="small"))
    interrupted.chmod(0o600)
    with open_results(interrupted, ids) as results:
        assert list(results.written) == [2]
        with pytest.raises(SetupError, match="Another run"), open_results(interrupted, ids):
            pass
        results.begin()
        add(results, ids, 1, b'{"run":2}')
        add(results, ids, 0, b'{"run":2}')
        results.finish()
    written = map(json.loads, interrupted.read_text().splitlines())
    found = [(row["custom_id"], row["response"]["body"]["run"]) for row in written]
    assert found == [("a", 2), ("b", 2), ("c", 1)]
    assert list(interrupted.parent.iterdir()) == [interrupted]
    assert interrupted.stat().st_mode & 0o777 == 0o600
    with open_results(interrupted, ids) as results:  # that run finished, so this one is new
        assert not results.written
        results.begin()


@pytest.mark.parametrize(
    ("text", "settings"),
    [(CLEAN.replace("🌍", "x"), SETTINGS), (CLEAN, Settings("other"))],
    ids=["request", "model"],
)
def test_answers_to_something_else_are_neither_used_nor_lost(interrupted, text, settings):
    before, ids = interrupted.read_bytes(), row_ids(read_rows(text.encode()), settings)
    with pytest.raises(SetupError, match="interrupted run"), open_results(interrupted, ids):
        pass
    assert interrupted.read_bytes() == before


def test_a_later_releases_marker_is_refused(interrupted):
    interrupted.with_name(interrupted.name + MARKER_SUFFIX).write_text('{"version": 2}\n')
    with pytest.raises(SetupError, match="later release"), open_results(interrupted, []):
        pass


def test_a_request_that_is_repeated_is_answered_each_time():
    assert len(set(row_ids(read_rows(CLEAN.encode() * 2), SETTINGS))) == 6
