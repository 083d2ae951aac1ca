"""Coded anatomy for label names.

The codes are those that pydicom ships for DICOM's segmentation property types (PS3.16, CID 7151).
"""

import re
from dataclasses import dataclass
from functools import cache

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

ANATOMICAL_STRUCTURE = Code("123037004", "SCT", "Anatomical Structure")
ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
TISSUE = Code("85756007", "SCT", "Tissue")
LESION = Code("52988006", "SCT", "Lesion")
_CATEGORIES_BY_CONTEXT_GROUP = {7191: TISSUE, 7192: ANATOMICAL_STRUCTURE, 7194: ABNORMAL_STRUCTURE}
# pydicom lacks the zones of the whole prostate.
_PROSTATE_ZONES = {
    "peripheral zone": Code("279706003", "SCT", "Peripheral zone of prostate"),
    "transition zone": Code("399384005", "SCT", "Transition zone of prostate"),
}
_LATERALITIES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
_IGNORED_WORDS = {"of", "the"}
# Common words in label names, and the word that the standard uses.
_SYNONYMS = {
    "l": "left",
    "r": "right",
    "grey": "gray",
    "oesophagus": "esophagus",
    "oedema": "edema",
    "tumor": "neoplasm",
    "tumour": "neoplasm",
    "vertebrae": "vertebra",
    "clavicula": "clavicle",
    "bowel": "intestine",
}
# Whole names that differ from the standard's by more than a word.
_ALIASES = {"urinary bladder": "bladder", "adrenal": "adrenal gland", "thyroid gland": "thyroid"}

# The words of a name, sorted and joined, or joined in their order so that "gall bladder" matches "gallbladder".
_NameKey = str


@dataclass(frozen=True)
class CodedAnatomy:
    """The meaning of a label.

    Attributes:
        category: The kind of thing, such as an anatomical structure.
        property_type: The thing itself, such as a kidney or a neoplasm.
        region: The organ in which an abnormal structure lies, if the name gives one.
        laterality: Left or right. It modifies `region` if there is one, and otherwise `property_type`.
    """

    category: Code
    property_type: Code
    region: Code | None = None
    laterality: Code | None = None


def find_coded_anatomy(label_name: str) -> CodedAnatomy:
    """Return the codes for `label_name`, such as "right kidney", "kidney_right" or "liver tumor".

    Only a whole name matches, apart from its side and numbers. Any other is coded as tissue, which claims nothing.
    """
    words = [word for word in _split_words(label_name) if not any(map(str.isdigit, word))]
    # In some names, such as "left ventricle", the side is part of the concept.
    if concept := _find_concept(words):
        return concept
    sides = [_LATERALITIES[word] for word in words if word in _LATERALITIES]
    laterality = sides[0] if len(sides) == 1 else None
    words = [word for word in words if word not in _LATERALITIES]
    if concept := _find_concept(words):
        return CodedAnatomy(concept.category, concept.property_type, laterality=laterality)
    for word in words:
        finding = _find_concept([word])
        if finding and finding.category == ABNORMAL_STRUCTURE:
            organ = _find_concept([other_word for other_word in words if other_word != word])
            if organ and organ.category == ANATOMICAL_STRUCTURE:
                return CodedAnatomy(ABNORMAL_STRUCTURE, finding.property_type, organ.property_type, laterality)
    return CodedAnatomy(TISSUE, TISSUE, laterality=laterality)


def _split_words(name: str) -> list[str]:
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = (_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", spaced_name.lower()))
    return [word for word in words if word not in _IGNORED_WORDS]


def _build_name_keys(words: list[str]) -> tuple[_NameKey, _NameKey]:
    return "".join(words), "".join(sorted(words))


def _find_concept(words: list[str]) -> CodedAnatomy | None:
    concepts = _index_concepts()
    name = " ".join(words)
    words = _ALIASES.get(name, name).split()
    return next((concepts[key] for key in _build_name_keys(words) if key in concepts), None)


@cache
def _index_concepts() -> dict[_NameKey, CodedAnatomy]:
    named_concepts = [("lesion", CodedAnatomy(ABNORMAL_STRUCTURE, LESION))]
    for name, zone in _PROSTATE_ZONES.items():
        named_concepts.append((name, CodedAnatomy(ANATOMICAL_STRUCTURE, zone)))
        named_concepts.append((f"prostate {name}", CodedAnatomy(ANATOMICAL_STRUCTURE, zone)))
    for context_group_id, category in _CATEGORIES_BY_CONTEXT_GROUP.items():
        context_group = getattr(codes, f"cid{context_group_id}")
        for keyword in context_group.dir():
            # pydicom raises AttributeError for the few keywords that have two codes.
            code = getattr(context_group, keyword, None)
            if code and code.scheme_designator == "SCT" and keyword != "Normal":
                named_concepts.append((keyword, CodedAnatomy(category, code)))
    return {key: concept for name, concept in named_concepts for key in _build_name_keys(_split_words(name))}
