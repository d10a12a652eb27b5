import random

import pytest

from espy.rag import Index
from tests.rag.embedders import Bag

HEADER = "| Id | Name |\n| --- | :-: |\n"


async def chunks(text, **options):
    """Every chunk, in order: a query with no words and no meaning ranks them all alike."""
    index = Index(":memory:", Bag(), **options)
    await index.add(text, source="a")
    return await index.search(".", k=10_000)


async def test_a_chunk_has_the_headings_above_it():
    text = """Intro.

# Plans

## Annual ##

Thirty days.

```sh
# not a heading
```

### Students

Half price.

Monthly
-------

No refund.

# C#

Sharp."""
    assert [(each.heading, each.text.splitlines()[-1]) for each in await chunks(text)] == [
        ((), "Intro."),
        (("Plans", "Annual"), "```"),
        (("Plans", "Annual", "Students"), "Half price."),
        (("Plans", "Monthly"), "No refund."),
        (("C#",), "Sharp."),
    ]


async def test_front_matter_a_rule_and_a_hashtag_are_no_headings():
    [chunk] = await chunks("---\ntitle: Plans\n---\n\nText.\n\n---\n\n#hashtag\n\n- item\n---")
    assert chunk.heading == ()


async def test_a_comment_in_a_file_of_code_is_no_heading(tmp_path):
    (tmp_path / "a.py").write_text("x = 1\n\n# The answer.\ny = 2")
    index = Index(":memory:")
    assert await index.add_file(tmp_path / "a.py") == 1
    assert (await index.search("answer"))[0].heading == ()


@pytest.mark.parametrize(("embedder", "query"), [(None, "cat refund"), (Bag(width=499), "kitten")])
async def test_a_chunk_is_found_by_its_headings(embedder, query):
    index = Index(":memory:", embedder)
    await index.add(
        "# dog\n\n## Terms\n\nA refund.\n\n# cat\n\nIntro, and more.\n\n## Terms\n\nrefund", source="a"
    )
    found = await index.search(query, k=2)
    assert (("cat", "Terms"), "## Terms\n\nrefund") in [(each.heading, each.text) for each in found]
    assert found[0].heading[0] == "cat"


async def test_every_row_of_a_table_stays_whole_and_under_its_header():
    for seed in range(20):
        rng = random.Random(seed)
        size = rng.randrange(80, 400)
        rows = [f"| {n:03} | {'x' * rng.randrange(30)} |" for n in range(rng.randrange(1, 60))]
        before, after = ([f"{side}{n}" for n in range(rng.randrange(80))] for side in "ab")
        text = f"{' '.join(before)}\n\n{HEADER}" + "\n".join(rows) + f"\n\n{' '.join(after)}"
        texts = [each.text for each in await chunks(text, chunk_size=size)]

        assert all(len(each) <= size for each in texts)
        assert [line for each in texts for line in each.splitlines() if line.startswith("| 0")] == rows
        assert all(each.count(HEADER) == ("| 0" in each) for each in texts)
        assert {word for each in texts for word in each.split()} >= {*before, *after}


async def test_a_row_longer_than_a_chunk_is_cut_and_keeps_its_header():
    words = [f"w{n}" for n in range(100)]
    texts = [each.text for each in await chunks(f"{HEADER}| 1 | {' '.join(words)} |", chunk_size=100)]
    assert all(each.startswith(HEADER) and len(each) <= 100 for each in texts)
    assert [word for each in texts for word in each.split() if word[0] == "w"] == words


async def test_no_mixture_of_markdown_loses_a_word_or_passes_the_size():
    pieces = ["\n", "\n\n", " ", " | ", "\n# ", "\n```\n", "\n---\n", f"\n{HEADER}", "\n|-|\n", "\n| "]
    for seed in range(30):
        rng = random.Random(seed)
        size = rng.randrange(1, 120)
        marks = [chr(0x4E00 + n) for n in range(80)]
        text = "".join(mark + rng.choice(pieces) for mark in marks)
        texts = [
            each.text for each in await chunks(text, chunk_size=size, overlap=rng.randrange(size // 2 + 1))
        ]
        assert all(0 < len(each) <= size for each in texts)
        assert set("".join(texts)) >= set(marks)
