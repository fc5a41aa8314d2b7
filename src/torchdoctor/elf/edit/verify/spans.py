"""Ranges of bytes in a file."""

from collections.abc import Iterable, Iterator

from torchdoctor.elf.edit.verify.reading import Reading, Record

Span = tuple[int, int]  # start and end


def without(spans: Iterable[Span], removed: list[Span]) -> Iterator[Span]:
    cuts = sorted(cut for cut in removed if cut[0] < cut[1])
    for start, end in spans:
        at = start
        for cut_start, cut_end in cuts:
            if at < cut_start < end:
                yield at, cut_start
            if cut_start < end:
                at = max(at, cut_end)
        if at < end:
            yield at, end


def is_clear_of(spans: list[Span], others: list[Span]) -> bool:
    return list(without(spans, others)) == spans


def section_spans(file: Reading) -> list[Span]:
    return [section_span(s) for s in file.sections if s.sh_type not in ("SHT_NULL", "SHT_NOBITS")]


def section_span(section: Record) -> Span:
    return section.sh_offset, section.sh_offset + section.sh_size


def segment_span(segment: Record) -> Span:
    return segment.p_offset, segment.p_offset + segment.p_filesz
