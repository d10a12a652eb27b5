"""`File`, `Citation` and logprobs as values."""

import json
import pickle
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espy import Citation, File, Message, estimate_tokens

PDF = b"%PDF-1.4\n1 0 obj << /Type /Pages >> 2 0 obj << /Type /Page >> \xff\n%%EOF"


def test_a_file_is_read_at_once_and_known_by_its_content(tmp_path):
    path = tmp_path / "report.txt"
    path.write_bytes(PDF)
    file = File(path)
    path.unlink()
    assert (file.name, file.media_type, file.data, file.text) == ("report.txt", "application/pdf", PDF, None)
    assert File("https://example.com/a%20b.pdf?x=1").name == "a b.pdf"


def test_text_from_a_windows_editor_is_the_same_file():
    assert File("\ufeffcafé\r\nau lait".encode()) == File("café\nau lait".encode())
    assert File(b"a\r\nb", "text/csv").text == "a\nb"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n\x1a\n", "is neither a PDF nor UTF-8 text"),
        ("hello".encode("utf-16"), "is neither a PDF nor UTF-8 text"),
    ],
)
def test_what_is_not_a_usable_file_is_refused_by_name(data, reason):
    with pytest.raises(ValueError, match=f"notes.doc {reason}"):
        File(data, name="notes.doc")


def test_a_huge_file_is_refused_by_name(tmp_path):
    with open(tmp_path / "huge.pdf", "wb") as file:
        file.truncate(2**30)
    with pytest.raises(ValueError, match=r"huge\.pdf is over the limit of 50 MB"):
        File(tmp_path / "huge.pdf")


def test_a_stored_message_never_reads_a_file():
    with pytest.raises(ValueError, match="not an http, https or data URL"):
        Message.from_dict({"role": "user", "content": [{"file": __file__, "media_type": "", "name": "a"}]})


def test_the_estimate_of_a_pdf_grows_with_its_pages_even_when_they_are_compressed():
    def tokens(data):
        return estimate_tokens(Message("user", File(data))) - estimate_tokens(Message("user", ""))

    packed = b"%PDF-1.5\n<</Type/ObjStm/N 3>>stream\r\n" + zlib.compress(b"<</Type/Page>>" * 3) + b"endstream"
    assert tokens(packed) == 3 * tokens(PDF) > 0


texts = st.text(max_size=8)
files = st.one_of(
    st.builds(File, st.text("aé\r\n", min_size=1).map(str.encode), name=st.none() | texts),
    st.builds(File, st.just(PDF) | st.just("https://example.com/a")),
    st.builds(File, st.just(b"RIFF\xff"), st.just("audio/wav")),
)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(texts | files, max_size=3),
    st.lists(st.builds(Citation, texts, st.none() | texts, texts, st.none() | st.integers(1, 9)), max_size=2),
    st.lists(st.tuples(texts, st.floats(-99, 0)), max_size=2),
)
def test_any_content_survives_json_and_pickle(content, citations, logprobs):
    message = Message("assistant", content, citations=citations, logprobs=logprobs)
    assert Message.from_dict(json.loads(json.dumps(message.to_dict()))) == message
    assert pickle.loads(pickle.dumps(message)) == message
    assert len({message, Message.from_dict(message.to_dict())}) == 1
