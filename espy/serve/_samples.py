"""The samples that a flow chose from, out of the note that it leaves."""

from __future__ import annotations

from collections.abc import Mapping

from espy import Note
from espy.serve._json import Json

MOST_SAMPLES = 50
LONGEST_SAMPLE = 4000
# For each flow's note, the fields that hold its samples and the place of the one that won.
_FIELDS = {
    "vote": ("ballots", "adopted"),
    "best_of": ("samples", "adopted"),
    "refine": ("tries", "adopted"),
    "cascade": ("steps", "adopted"),
    "search": ("nodes", "best"),
}


def flow_of(note: Note) -> Json | None:
    """The flow's name and samples, if this is a flow's note. It leaves out the text of their errors."""
    if note.name not in _FIELDS:
        return None
    samples, winner = map(note.data.get, _FIELDS[note.name])
    if not (isinstance(samples, list) and all(isinstance(each, Mapping) for each in samples)):
        return None
    kept = [(place, each) for place, each in enumerate(samples) if place < MOST_SAMPLES or place == winner]
    listed = [_sample(each, won=place == winner) for place, each in kept]
    return {"name": note.name, "count": len(samples), "samples": listed}


def _sample(sample: Mapping[str, object], *, won: bool) -> Json:
    text = str(sample.get("answer") or sample.get("added") or sample.get("state") or "")
    score = sample.get("score")
    return {
        "text": text[:LONGEST_SAMPLE],
        "won": won,
        "failed": bool(sample.get("error")),
        "score": score if isinstance(score, int | float) else None,
    }
