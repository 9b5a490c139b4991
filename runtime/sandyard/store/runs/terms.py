"""The terms under which an ended run is indexed. Each term names a sorted list of a team's runs."""

import hashlib
import json

from sandyard.spec.runtime.templates import display_name
from sandyard.store.runs.model import Run, RunFilter

# A run with more metadata goes in one list that every search by metadata reads, so that it costs few writes.
MAX_INDEXED_PAIRS = 32
_MAX_PAIRS_TRIED = 4


def terms_of(run: Run) -> list[str]:
    """Return the terms by which a run can be found."""
    image = display_name(run.image)
    terms = [_term("image", image), _term("version", image, run.version), _term("reason", run.end_reason)]
    if run.parent:
        terms.append(_term("parent", run.parent))
    if len(run.metadata) > MAX_INDEXED_PAIRS:
        return [*terms, _term("metadata")]
    return [*terms, *(_term("metadata", *pair) for pair in run.metadata.items())]


def ways_to_find(wanted: RunFilter) -> list[list[str]]:
    """Return one group of terms for each condition. The lists of any one group have every run that matches."""
    pairs = list(wanted.metadata.items())[:_MAX_PAIRS_TRIED]
    ways = [[_term("parent", wanted.parent)]] if wanted.parent else []
    ways += [[_term("metadata", *pair), _term("metadata")] for pair in pairs]
    if wanted.end_reasons:
        ways.append([_term("reason", reason) for reason in sorted(set(wanted.end_reasons))])
    if wanted.image:
        ways.append(
            [_term("version", wanted.image, wanted.version) if wanted.version else _term("image", wanted.image)]
        )
    return ways


def _term(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
