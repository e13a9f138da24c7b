"""What each file format does: read a `Spec`, say what an edit means for it, and write it back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from gputok.formats.checks import check_ids
from gputok.formats.hf_spelling import with_spelt_parts
from gputok.formats.hf_steps import read_parts
from gputok.spec import FIRST_TEXT, SECOND_TEXT, AddedToken, Slot, Source, Spec, Templates


class Format(ABC):
    """Reading what `write` gives must give the same spec again, whatever the edits were.

    Fingerprints are hashes of what `write` gives, so its bytes must never change.
    """

    file_name: ClassVar[str]  # In a saved folder.
    holds_template: ClassVar[bool] = False  # If not, a folder's config says whether to add bos and eos.
    can_end_early: ClassVar[bool] = False  # A file that was cut short may still be read without an error.

    @abstractmethod
    def read(self, source: Source) -> Spec: ...

    @abstractmethod
    def write(self, spec: Spec) -> Source:
        """`spec.source`, changed where the spec now differs from it."""

    @abstractmethod
    def with_tokens(self, spec: Spec, tokens: Sequence[AddedToken]) -> Spec:
        """Each replaces the added token with its content, if any. New ones come in order of id."""

    @abstractmethod
    def with_parts(self, spec: Spec, parts: Mapping[str, Any]) -> Spec:
        """Each part is as in a `tokenizer.json` of either version, or None."""

    @abstractmethod
    def with_template(self, spec: Spec, before: Mapping[str, int], after: Mapping[str, int]) -> Spec: ...

    @abstractmethod
    def with_prefix_space(self, spec: Spec, wanted: bool) -> Spec: ...

    def spelling(self, content: str, special: bool) -> str:
        """The token that a caller adds, as this format's vocabularies spell it."""
        return content


class ModelOnlyFormat(Format):
    """Its file has no place for a template or for other parts, so those are kept beside it."""

    @abstractmethod
    def read_model(self, source: Source) -> Spec:
        """Without the template and the parts."""

    @abstractmethod
    def write_model(self, spec: Spec) -> Source: ...

    @abstractmethod
    def with_steps(self, spec: Spec) -> Spec:
        """With the normalisers, pre-tokenizers and decoder that `spec.parts` makes of the file's own."""

    def read(self, source: Source) -> Spec:
        spec = self.read_model(source).changed(source=source, parts=source.parts)
        if source.parts:
            spec = self._lowered(spec)
        check_ids([*source.before, *source.after])
        if source.before or source.after:
            spec = spec.changed(templates=_around(source.before, source.after))
        return spec

    def write(self, spec: Spec) -> Source:
        ids = [FIRST_TEXT] if "post_processor" in spec.parts else [slot.id for slot in spec.templates.single]
        text = ids.index(FIRST_TEXT)
        return replace(self.write_model(spec), before=ids[:text], after=ids[text + 1 :], parts=spec.parts)

    def with_parts(self, spec: Spec, parts: Mapping[str, Any]) -> Spec:
        return self._lowered(spec.changed(parts=with_spelt_parts(spec.parts, parts)))

    def with_template(self, spec: Spec, before: Mapping[str, int], after: Mapping[str, int]) -> Spec:
        parts = {name: part for name, part in spec.parts.items() if name != "post_processor"}
        return spec.changed(parts=parts, templates=_around([*before.values()], [*after.values()]))

    def _lowered(self, spec: Spec) -> Spec:
        return self.with_steps(
            spec.changed(templates=read_parts(spec.parts).get("templates", spec.templates))
        )


def _around(before: Sequence[int], after: Sequence[int]) -> Templates:
    first, second = (
        tuple(Slot(index, type_id) for index in (*before, text, *after))
        for type_id, text in enumerate((FIRST_TEXT, SECOND_TEXT))
    )
    return Templates(first, first + second)
